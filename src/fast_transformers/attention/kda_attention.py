"""Kimi Delta Attention (Kimi Linear, 2025)."""

import torch
from torch import Tensor, nn

from .._layers.dense import project
from ._mixer import Mixer, decay_over, initial_log_rates, initial_step_bias, step_sizes
from .context import Context


class KDAAttention(Mixer, name="kda"):
    """Gated DeltaNet with a decay for each key channel, and gates of low rank.

        q, k, v = SiLU(convolution(q, k, v)), and q and k are scaled to unit length
        a_t = exp(−exp(A_log) · softplus(decay_up(decay_down(x_t)) + dt_bias))
        β_t = σ(beta_projection(x_t))
        P   = diag(a_t) S_{t−1}
        S_t = P + β_t k_t (v_t − Pᵀ k_t)ᵀ
        y_t = norm(q_tᵀ S_t / √E) · σ(gate_up(gate_down(x_t)))

    x is the layer's input. The norm is an RMSNorm over each value head, whose width is the rank.
    """

    def _add_gates(self, bias: bool) -> None:
        width, heads = self.model_dimensions, self.n_value_heads
        rank = self.n_kv_heads * self.value_dimensions // heads
        self.beta_projection = nn.Linear(width, heads, bias)
        self.decay_down = nn.Linear(width, rank, bias=False)
        self.decay_up = nn.Linear(rank, heads * self.query_dimensions, bias=False)
        self.gate_down = nn.Linear(width, rank, bias=False)
        self.gate_up = nn.Linear(rank, self.n_heads * self.value_dimensions, bias)
        self.A_log = initial_log_rates(heads, lowest=1)
        self.dt_bias = initial_step_bias(heads * self.query_dimensions)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        x = context.inputs
        q, k, v = self._heads(q, k, v, context)
        beta = project(self.beta_projection, x, torch.sigmoid)
        steps = step_sizes(project(self.decay_up, project(self.decay_down, x)), self.dt_bias)
        log_decay = decay_over(self._per_value_head(steps), self.A_log.unsqueeze(1))
        y = context.delta_attention(q, k, v, beta, log_decay=log_decay, normalize_qk=True)
        return self._gated(y, project(self.gate_up, project(self.gate_down, x), torch.sigmoid))
