"""The layers around attention, for whatever the native kernels of the same names cannot do.

A dropout is its rate and an int32 seed. Both back ends draw the same mask from it.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..calls import DROPOUT_BITS, accumulation_dtype
from ._dropout import random_bits


def swiglu(x: Tensor) -> Tensor:
    """silu(first half) · second half (Shazeer 2020)."""
    gate, value = x.chunk(2, dim=-1)
    return functional.silu(gate) * value


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "swiglu": swiglu,
}


def activate(
    x: Tensor, residual: Tensor | None, activation: str, dropout: tuple[float, Tensor] | None
) -> Tensor:
    """residual + dropout(activation(x)), rounded once."""
    y = _ACTIVATIONS[activation](x.float())
    if dropout:
        (rate, seed), width = dropout, y.shape[-1]
        rows = torch.arange(y.numel() // width, device=y.device).view(*y.shape[:-1], 1)
        bits = random_bits(seed, seed.new_zeros(()), rows, torch.arange(width, device=y.device))
        y = y * (bits >= round(rate * (1 << DROPOUT_BITS))) * (1 / (1 - rate))
    return (y if residual is None else residual + y).to(x.dtype)


def norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool
) -> Tensor:
    """LayerNorm if `centred`, else RMSNorm, which has no bias."""
    if centred:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)
    # Written out, since torch's own changes a tensor in place that a selective checkpoint may keep.
    wide = x.to(accumulation_dtype(x.dtype))
    y = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (y if weight is None else y * weight).to(x.dtype)
