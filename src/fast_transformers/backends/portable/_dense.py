"""The work around attention. Dropout draws the same mask from a seed as the native kernel does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._support.autocast import without_autocast
from ..calls import DROPOUT_BITS, Activate, Gate, Linear, Norm
from ._autograd import differentiate
from ._dropout import random_bits


def swiglu(x: Tensor) -> Tensor:
    """silu(first half) · second half (Shazeer 2020)."""
    gate, value = x.chunk(2, dim=-1)
    return functional.silu(gate) * value


def geglu(x: Tensor) -> Tensor:
    """gelu(first half) · second half."""
    gate, value = x.chunk(2, dim=-1)
    return functional.gelu(gate) * value


def tanh_gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanhgelu": tanh_gelu,
    "swiglu": swiglu,
    "geglu": geglu,
}


def linear(call: Linear) -> tuple[Tensor]:
    with without_autocast(call.x):
        y = ACTIVATIONS[call.activation](functional.linear(call.x, call.weight, call.bias))
    return ((y if call.addend is None else y + call.addend).contiguous(),)


def add_product(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return linear(Linear(x, weight, None, y))[0]


def linear_backward(call: Linear, results: object, *wanted: Any) -> list[Tensor]:
    return call.gradients(linear, *wanted)


def activate(call: Activate) -> tuple[Tensor]:
    y = ACTIVATIONS[call.activation](call.x.float())
    if call.seed is not None:
        seed, rate, width = call.seed, call.dropout, y.shape[-1]
        rows = torch.arange(y.numel() // width, device=y.device).view(*y.shape[:-1], 1)
        bits = random_bits(seed, seed.new_zeros(()), rows, torch.arange(width, device=y.device))
        y = y * (bits >= round(rate * (1 << DROPOUT_BITS))) * (1 / (1 - rate))
    return ((y if call.addend is None else call.addend + y).to(call.x.dtype).contiguous(),)


def gate(call: Gate) -> tuple[Tensor]:
    y = ACTIVATIONS[call.activation](call.x.float()) * call.value
    return (y.to(call.x.dtype).contiguous(),)


def norm(call: Norm) -> tuple[Tensor]:
    x = call.x.float() if call.update is None else call.x.float() + call.update
    x = x - x.mean(-1, keepdim=True) if call.centred else x
    y = x * (x.square().mean(-1, keepdim=True) + call.eps).rsqrt()
    y = y if call.weight is None else y * call.weight
    return ((y if call.bias is None else y + call.bias).to(call.x.dtype).contiguous(),)


def activate_backward(call: Activate, results: object, *wanted: Any) -> list[Tensor]:
    return differentiate(activate, call, *wanted)


def gate_backward(call: Gate, results: object, *wanted: Any) -> list[Tensor]:
    return differentiate(gate, call, *wanted)


def norm_backward(call: Norm, results: object, *wanted: Any) -> list[Tensor]:
    return differentiate(norm, call, *wanted)
