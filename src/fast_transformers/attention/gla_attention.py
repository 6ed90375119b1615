"""The whole layer of Gated Linear Attention (Yang et al. 2024)."""

from torch import Tensor, nn
from torch.nn.functional import silu

from .._layers.dense import project
from ._mixer import Mixer
from .base import log_sigmoid
from .context import Context

# A low rank keeps the decay's projection small, and a high temperature keeps it near 1.
_RANK = 16
_TEMPERATURE = 16.0


class GLAAttention(Mixer, name="gla"):
    """Linear attention with a decay for each key channel, no feature map, and a gated norm.

        a_t = σ(decay_up(decay_down(x_t)))^(1/16)
        S_t = diag(a_t) S_{t−1} + k_t v_tᵀ
        y_t = norm(q_tᵀ S_t / √E) · SiLU(gate_projection(x_t))

    x is the layer's input. The norm is an RMSNorm over each value head. The paper has no
    convolution, so there is one only if `conv_size` is set.
    """

    _default_conv_size = 0

    def _add_gates(self, bias: bool) -> None:
        width = self.model_dimensions
        self.decay_down = nn.Linear(width, _RANK, bias=False)
        self.decay_up = nn.Linear(_RANK, self.n_value_heads * self.query_dimensions)
        self.gate_projection = nn.Linear(width, self.n_heads * self.value_dimensions, bias)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        x = context.inputs
        q, k, v = self._heads(q, k, v, context)
        logits = project(self.decay_up, project(self.decay_down, x))
        log_decay = self._per_value_head(log_sigmoid(logits) / _TEMPERATURE)
        q = q * self.query_dimensions**-0.5
        y = context.linear_attention(
            q, k, v, feature_map=None, normalize=False, log_decay=log_decay
        )
        return self._gated(y, project(self.gate_projection, x, silu))
