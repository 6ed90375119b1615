"""Mamba-2 (Dao and Gu 2024)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .._layers.dense import project
from ..functional.weights import repeat_heads
from ._mixer import Mixer, decay_over, initial_log_rates, initial_step_bias, step_sizes
from .context import Context


class Mamba2Attention(Mixer, name="mamba2"):
    """The state space layer as linear attention: its C, B and x are q, k and v.

        q, k, v = SiLU(convolution(q, k, v))
        Δ_t = softplus(decay_projection(x_t) + dt_bias)
        S_t = exp(−exp(A_log) Δ_t) S_{t−1} + Δ_t k_t v_tᵀ
        y_t = norm((q_tᵀ S_t + D v_t) · SiLU(gate_projection(x_t))) · norm_weight

    x is the layer's input. The paper's groups are `n_heads`, its heads `n_value_heads`, and its
    state size `query_dimensions`. The norm is an RMSNorm over each group.
    """

    _has_conv_bias = True

    def _make_norm(self, head_width: int) -> nn.Module:
        eps = 1e-6 if self.norm_eps is None else self.norm_eps
        return nn.RMSNorm(self.value_dimensions, eps, elementwise_affine=False)

    def _add_gates(self, bias: bool) -> None:
        width, heads = self.model_dimensions, self.n_value_heads
        self.decay_projection = nn.Linear(width, heads, bias=False)
        self.gate_projection = nn.Linear(width, self.n_heads * self.value_dimensions, bias)
        self.A_log = initial_log_rates(heads, lowest=1)
        self.dt_bias = initial_step_bias(heads)
        self.D = nn.Parameter(torch.ones(heads))
        self.norm_weight = nn.Parameter(torch.ones(self.n_heads * self.value_dimensions))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        x = context.inputs
        q, k, v = self._heads(q, k, v, context)
        steps = step_sizes(project(self.decay_projection, x), self.dt_bias)
        log_decay, written = decay_over(steps, self.A_log), (v * steps.unsqueeze(3)).to(v.dtype)
        y = context.linear_attention(
            q, k, written, feature_map=None, normalize=False, log_decay=log_decay
        )
        skipped = repeat_heads(v * self.D.unsqueeze(1), y.shape[2])
        gated = (y + skipped).flatten(2) * project(self.gate_projection, x, silu)
        return self._gated(gated.to(y.dtype).unflatten(2, (self.n_heads, -1)), self.norm_weight)
