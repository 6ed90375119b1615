"""Softmax attention with a gate on its output (Qiu et al. 2025), as in Qwen3.5."""

import torch
from torch import Tensor, nn

from .._layers.dense import project
from ..attention import Context, FullAttention


class GatedFullAttention(FullAttention):
    """FullAttention's heads, each channel times σ(gate_projection(x)) of the layer's input x."""

    needs_input = True

    def __init__(
        self, model_dimensions: int, channels: int, bias: bool, attention_dropout: float
    ) -> None:
        super().__init__(attention_dropout=attention_dropout)
        self.model_dimensions = model_dimensions
        self.gate_projection = nn.Linear(model_dimensions, channels, bias)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        y = super().attend(q, k, v, context)
        gate = project(self.gate_projection, context.inputs, torch.sigmoid)
        return y * gate.reshape(y.shape)
