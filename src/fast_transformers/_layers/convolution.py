"""The weights of the short convolution in front of a scan."""

from typing import Any

import torch
from torch import Tensor, nn


class ShortConvolution(nn.Module):
    """SiLU of a causal convolution of each channel, by `weight` (C, K). Drawn as in Conv1d."""

    def __init__(self, channels: int, size: int, bias: bool) -> None:
        super().__init__()
        bound = size**-0.5
        self.weight = nn.Parameter(torch.empty(channels, size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(channels).uniform_(-bound, bound)) if bias else None

    def forward(self, x: Tensor, context: Any) -> Tensor:
        return context.convolve(x, self.weight, self.bias, silu=True)  # type: ignore[no-any-return]
