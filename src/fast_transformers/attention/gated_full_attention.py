"""Softmax attention with a gate on its output (Qiu et al. 2025), as in Qwen3.5."""

from typing import Any

import torch
from torch import Tensor, nn

from .._layers.dense import project
from .context import Context
from .full_attention import FullAttention


class GatedFullAttention(FullAttention):
    """FullAttention's heads, each channel times σ(gate_projection(x)) of the layer's input x.

    Args:
        model_dimensions: The width of x.
        channels: H · D.
        bias: Whether the gate's projection has one.
        attention_dropout: As in FullAttention.
    """

    needs_input = True

    def __init__(
        self,
        model_dimensions: int,
        channels: int,
        bias: bool = False,
        attention_dropout: float = 0.1,
    ) -> None:
        super().__init__(attention_dropout=attention_dropout)
        self.model_dimensions = model_dimensions
        self.gate_projection = nn.Linear(model_dimensions, channels, bias)

    def _saved_options(self) -> dict[str, Any]:
        gate = self.gate_projection
        own = {"channels": getattr(gate, "out_features", 1), "bias": getattr(gate, "bias", None)}
        return super()._saved_options() | own

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        y = super().attend(q, k, v, context)
        gate = project(self.gate_projection, context.inputs, torch.sigmoid)
        return y * gate.reshape(y.shape)
