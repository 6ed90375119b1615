"""Products, lookups and caches in eight bits. Only the products have gradients."""

import torch
from torch import Tensor

from .. import _operators
from .._support.torch_internals.tensors import recorded
from ..backends import calls, int8, native
from .checks import FLOATS
from .dense import activate, is_dense, suits_kernel

_MOST_SPREADS = 32  # Up to which a row's peak leaves four steps of int8 to a typical spread.


def linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, shape: tuple[int, int], activation: str = "none"
) -> Tensor:
    """activation(x Wᵀ + bias), where W (outputs, inputs) is `packed`.

    It is differentiable in x and bias. The gradient of x is an int8 product too.
    """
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
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    bias = bias.float() if bias is not None and bias.dtype is torch.float64 else bias
    is_apart = recorded(x, bias) or (activation in calls.JOINED and outputs % 32)
    fused = "none" if is_apart else activation
    (y,) = _operators.int8_linear(calls.Int8Linear(x, bias, packed, outputs, fused))
    return y if fused == activation else activate(y, activation)


def suits_adapted(
    x: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, shape: tuple[int, int]
) -> bool:
    """Whether `adapted` takes these: all in one dtype, without autocast, and of fitting shapes."""
    return (
        is_dense(x, bias, down, up)
        and x.dtype is down.dtype is up.dtype
        and not torch.is_autocast_enabled("cpu")
        and (down.dim(), up.dim()) == (2, 2)
        and (up.shape[0], down.shape[1]) == shape
        and (x.shape[-1], up.shape[1]) == (shape[1], down.shape[0])
        and (bias is None or bias.shape == shape[:1])
        and bool(x.numel() and down.numel())
    )


def adapted(
    x: Tensor, packed: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> Tensor:
    """x Wᵀ + bias + scale · x downᵀ upᵀ, for tensors that pass `suits_adapted`."""
    _check(packed, (up.shape[0], down.shape[1]))
    call = calls.Int8Adapted(x.contiguous(), bias, down, up, packed, scale)
    return _operators.int8_adapted(call)[0]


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


def cache_rows(x: Tensor, dtype: torch.dtype = torch.int8) -> Tensor:
    """Keys or values (N, H, T, E) as rows of a cache: int8 (..., E + 4), or int16 (..., E + 2)."""
    return native.cache_rows(x, dtype) if suits_kernel(x) else int8.cache_rows(x, dtype)


def is_cache(x: object) -> bool:
    """Whether it has a dtype that `cache_rows` gives."""
    return getattr(x, "dtype", None) in int8.SCALE_ENTRIES


def fixed_tokens(vocabulary: int, device: torch.device) -> Tensor:
    """Six texts of two tokens. What `cache_dtype` makes of them depends on no prompt or batch."""
    return (torch.arange(1, 13, device=device) * vocabulary // 13).view(-1, 2)


def cache_dtype(samples: Tensor) -> torch.dtype:
    """int8 if that tells keys or values like these apart, else int16. They are (N, H, E).

    A row's step follows its largest channel. So a large bias, or one channel in other units, leaves
    few steps for what varies between tokens.
    """
    samples = samples.float()
    peaks, spreads = samples.abs().amax(2).median(0).values, samples.std(0).median(1).values
    return torch.int16 if (peaks > _MOST_SPREADS * spreads).any() else torch.int8


def readable(
    q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
    """Floats for an int8 cache. If the kernel can read that as it is, they only stand in for it."""
    if (k.dim(), v.dim()) != (4, 4) or min(map(int8.channels, (k, v))) <= 0:
        raise TypeError("k and v are int8, but are not the rows of an int8 cache.")
    is_usual = k.stride(3) == v.stride(3) == 1 and abs(scale or 0) <= 1 and not recorded(*others)
    if not (is_usual and suits_kernel(q, others=(k, v)) and k.shape[0] == v.shape[0] == q.shape[0]):
        return int8.cache_values(k, q.dtype), int8.cache_values(v, q.dtype), None
    blanks = [q.new_empty(()).expand(*x.shape[:3], int8.channels(x)) for x in (k, v)]
    return blanks[0], blanks[1], (k, v)
