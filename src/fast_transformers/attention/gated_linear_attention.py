"""Causal linear attention with the gate of Yang et al. 2024."""

from torch import Tensor, nn

from .._layers.dense import project
from .._support.options import whole_number
from ..events import EventDispatcher
from .base import GatedScan, log_sigmoid
from .context import Context

# A low rank keeps the gate small, and a high temperature keeps it near 1.
_RANK = 16
_TEMPERATURE = 16.0


class GatedLinearAttention(GatedScan, name="gated-linear"):
    """Causal linear attention in which each token decides how much of each channel to keep.

        a_t = σ(gate_up(gate_down(x_t)))^(1/16)
        S_t = diag(a_t) S_{t−1} + φ(k_t) v_tᵀ

    x is the layer's input and φ = elu + 1. The output is normalised, as in linear attention.

    Args:
        model_dimensions: The width of x.
        n_heads: H.
        query_dimensions: E, the width of one head.
        n_kv_heads: The number of key heads, which have the gates; H by default.
        event_dispatcher: A dispatcher, or the name of one.
    """

    def __init__(
        self,
        model_dimensions: int,
        n_heads: int,
        query_dimensions: int,
        n_kv_heads: int | None = None,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__(model_dimensions, n_heads, n_kv_heads, event_dispatcher)
        self.query_dimensions = whole_number("query_dimensions", query_dimensions)
        self.gate_down = nn.Linear(self.model_dimensions, _RANK, bias=False)
        self.gate_up = nn.Linear(_RANK, self.n_kv_heads * self.query_dimensions)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        logits = project(self.gate_up, project(self.gate_down, context.inputs))
        log_decay = (log_sigmoid(logits) / _TEMPERATURE).unflatten(-1, (self.n_kv_heads, -1))
        return context.linear_attention(q, k, v, log_decay=log_decay)
