"""Softmax attention with a gate on its output (Qiu et al. 2025), as in Qwen3.5."""

from typing import Any

import torch
from torch import Tensor, nn

from .._layers.dense import project
from .base import InnerAttention
from .context import Context
from .full_attention import FullAttention


class GatedFullAttention(FullAttention):
    """FullAttention's heads, each channel times σ(gate_projection(x)) of the layer's input x.

    Args:
        model_dimensions: The width of x.
        channels: H · D.
        bias: Whether the gate's projection has one.
        attention_dropout: As in FullAttention.
        inner_attention: Another type to gate in FullAttention's place, as `swap_attention` leaves.
    """

    needs_input = True

    def __init__(
        self,
        model_dimensions: int,
        channels: int,
        bias: bool = False,
        attention_dropout: float = 0.1,
        inner_attention: InnerAttention | None = None,
    ) -> None:
        super().__init__(attention_dropout=attention_dropout)
        if inner_attention is not None and not inner_attention._has_rule():
            raise ValueError(
                f"{type(inner_attention).__name__} cannot be gated: it states no rule as `attend`."
            )
        self.inner_attention = inner_attention
        self.model_dimensions = model_dimensions
        self.gate_projection = nn.Linear(model_dimensions, channels, bias)

    always_causal = property(lambda self: self._inner("always_causal", False))
    can_be_causal = property(lambda self: self._inner("can_be_causal", True))
    grouped_heads = property(lambda self: self._inner("grouped_heads", True))
    _biases = property(lambda self: self._inner("_biases", "any"))
    _moves_tokens = property(lambda self: self._inner("_moves_tokens", False))

    def _inner(self, name: str, default: Any) -> Any:
        return getattr(self.inner_attention, name, default)

    def _saved_options(self) -> dict[str, Any]:
        gate = self.gate_projection
        own = {"channels": getattr(gate, "out_features", 1), "bias": getattr(gate, "bias", None)}
        return super()._saved_options() | own

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        y: Tensor = self._inner("attend", super().attend)(q, k, v, context)
        gate = project(self.gate_projection, context.inputs, torch.sigmoid)
        return y * gate.reshape(y.shape)
