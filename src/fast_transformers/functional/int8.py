"""Products, lookups and caches in eight bits. None has a gradient."""

import torch
from torch import Tensor

from .. import _operators
from .._support.torch_internals.tensors import recorded
from ..backends import calls, int8, native
from .checks import FLOATS
from .dense import activate, suits_kernel


def linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, shape: tuple[int, int], activation: str = "none"
) -> Tensor:
    """activation(x Wᵀ + bias), where W (outputs, inputs) is `packed`."""
    outputs, inputs = shape
    if x.dtype not in FLOATS or x.shape[-1:] != (inputs,) or x.device != packed.device:
        raise ValueError(
            f"The input is {tuple(x.shape)} of {x.dtype} on {x.device}, but must be floats "
            f"(..., {inputs}) on {packed.device}."
        )
    _check(packed, shape)
    if bias is not None and (
        bias.shape != (outputs,) or bias.dtype not in FLOATS or bias.device != x.device
    ):
        raise ValueError(f"bias is {tuple(bias.shape)}, but must be ({outputs},) floats beside x.")
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    bias = bias.float() if bias is not None and bias.dtype is torch.float64 else bias
    fused = "none" if activation == "swiglu" and outputs % 32 else activation
    (y,) = _operators.int8_linear(calls.Int8Linear(x, packed, bias, outputs, fused))
    return y if fused == activation else activate(y, activation)


def lookup(tokens: Tensor, packed: Tensor, shape: tuple[int, int], like: Tensor) -> Tensor:
    """The rows of W for int64 `tokens`, which must all exist, in the dtype of `like`."""
    _check(packed, shape)
    if suits_kernel(like.new_empty(1), others=(tokens, packed)):
        return native.lookup(packed, tokens, like, shape[1])
    rows = int8.unpack(packed, tokens.flatten(), shape[1])
    return rows.to(like.dtype).reshape(*tokens.shape, shape[1])


def _check(packed: Tensor, shape: tuple[int, int]) -> None:
    if (
        packed.shape != int8.packed_shape(*shape)
        or packed.dtype is not torch.uint8
        or not packed.is_contiguous()
    ):
        raise ValueError(
            f"The packed weight is {tuple(packed.shape)} of {packed.dtype}, which is no contiguous "
            f"int8 form of {shape}. Quantise the float model again."
        )


def cache_rows(x: Tensor) -> Tensor:
    """Keys or values (N, H, T, E) as rows of an int8 cache, (N, H, T, E + 4)."""
    return native.cache_rows(x) if suits_kernel(x) else int8.cache_rows(x)


def readable(
    q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
    """Floats for an int8 cache. If the kernel can read that as it is, they only stand in for it."""
    if (k.dim(), v.dim()) != (4, 4) or min(k.shape[3], v.shape[3]) <= int8.SCALE_BYTES:
        raise TypeError("k and v are int8, but are not the rows of an int8 cache.")
    is_usual = k.stride(3) == v.stride(3) == 1 and abs(scale or 0) <= 1 and not recorded(*others)
    if not (is_usual and suits_kernel(q, others=(k, v)) and k.shape[0] == v.shape[0] == q.shape[0]):
        return int8.cache_values(k, q.dtype), int8.cache_values(v, q.dtype), None
    blanks = [q.new_empty(()).expand(*x.shape[:3], x.shape[3] - int8.SCALE_BYTES) for x in (k, v)]
    return blanks[0], blanks[1], (k, v)
