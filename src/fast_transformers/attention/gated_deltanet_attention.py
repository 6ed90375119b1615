"""Gated DeltaNet (Yang et al. 2025), as in Qwen3-Next and Qwen3.5."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .._layers.dense import project
from ._mixer import Mixer, decay_over, initial_log_rates, initial_step_bias, step_sizes
from .context import Context


class GatedDeltaNetAttention(Mixer, name="gated-deltanet"):
    """The delta rule with Mamba-2's decay, between a short convolution and a gated norm.

        q, k, v = SiLU(convolution(q, k, v)), and q and k are scaled to unit length
        a_t = exp(−exp(A_log) · softplus(decay_projection(x_t) + dt_bias))
        β_t = σ(beta_projection(x_t))
        S_t = a_t S_{t−1} + β_t k_t (v_t − a_t S_{t−1}ᵀ k_t)ᵀ
        y_t = norm(q_tᵀ S_t / √E) · SiLU(gate_projection(x_t))

    x is the layer's input. The norm is an RMSNorm over each value head.
    """

    def _add_gates(self, bias: bool) -> None:
        width, heads = self.model_dimensions, self.n_value_heads
        self.beta_projection = nn.Linear(width, heads, bias)
        self.decay_projection = nn.Linear(width, heads, bias=False)
        self.gate_projection = nn.Linear(width, self.n_heads * self.value_dimensions, bias)
        self.A_log = initial_log_rates(heads, lowest=0.01)
        self.dt_bias = initial_step_bias(heads)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        x = context.inputs
        q, k, v = self._heads(q, k, v, context)
        beta = project(self.beta_projection, x, torch.sigmoid)
        steps = step_sizes(project(self.decay_projection, x), self.dt_bias)
        log_decay = decay_over(steps, self.A_log)
        y = context.delta_attention(q, k, v, beta, log_decay=log_decay, normalize_qk=True)
        return self._gated(y, project(self.gate_projection, x, silu))
