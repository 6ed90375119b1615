"""A Linear and a norm whose weights are stored in another way than torch's."""

import torch
from torch import Tensor, nn

from ..functional import dense
from .quantized_weight import Int8Weight, project


class TransposedLinear(nn.Module):
    """x W + bias, for W (in_features, out_features) in floats or in int8, as GPT-2 has it."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.in_features, self.out_features = weight.shape
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x)

    def project(self, x: Tensor, activation: str = "none") -> Tensor:
        weight = self.weight
        if isinstance(weight, Int8Weight):
            return project(weight, x, self.bias, weight.sizes, activation)
        return dense.linear(x, weight.t(), self.bias, activation)


class OffsetRMSNorm(nn.Module):
    """RMSNorm that multiplies by 1 + weight, in at least float32, as Gemma's does."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.width, self.eps = width, eps
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, update: Tensor | None = None) -> Tensor:
        """The norm of x + update."""
        weight = self.weight
        gain = (weight.float() if weight.element_size() < 4 else weight) + 1
        return dense.rms_norm(x, (self.width,), gain, self.eps, update).type_as(x)
