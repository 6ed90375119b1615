"""The gated delta rule (Yang et al. 2025)."""

import torch
from torch import Tensor, nn

from .._layers.dense import project
from ..events import EventDispatcher
from .base import GatedScan, log_sigmoid
from .context import Context


class DeltaAttention(GatedScan, name="delta"):
    """Each token replaces part of the value stored under its key, instead of adding to it.

        a_t = σ(decay_projection(x_t)),  β_t = σ(beta_projection(x_t))
        P   = a_t S_{t−1}
        S_t = P + β_t k_t (v_t − Pᵀ k_t)ᵀ
        y_t = q_tᵀ S_t / √E

    x is the layer's input. Queries and keys are scaled to unit length.

    Args:
        model_dimensions: The width of x.
        n_heads: H.
        n_kv_heads: The number of key heads, which have the gates; H by default.
        event_dispatcher: A dispatcher, or the name of one.
    """

    def __init__(
        self,
        model_dimensions: int,
        n_heads: int,
        n_kv_heads: int | None = None,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__(model_dimensions, n_heads, n_kv_heads, event_dispatcher)
        self.beta_projection = nn.Linear(self.model_dimensions, self.n_kv_heads)
        self.decay_projection = nn.Linear(self.model_dimensions, self.n_kv_heads)
        # Heads start with memories of 1,100 down to 20 tokens. A bias of 0 would give 2.
        with torch.no_grad():
            self.decay_projection.bias.copy_(torch.linspace(7, 3, self.n_kv_heads))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        x = context.inputs
        beta = project(self.beta_projection, x, torch.sigmoid)
        log_decay = log_sigmoid(project(self.decay_projection, x))
        return context.delta_attention(q, k, v, beta, log_decay=log_decay, normalize_qk=True)
