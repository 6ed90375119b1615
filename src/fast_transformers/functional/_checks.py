"""Argument checks. Whatever passes them is safe to hand to a kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.calls import accumulation_dtype as accumulation_dtype

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
BOOL = (torch.bool,)


def autocast_inputs(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors in autocast's dtype if it is on. As in torch, float64 is left alone."""
    device = "cpu" if tensors[0].is_cpu else tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(x.to(dtype) if x.dtype in FLOATS[:3] else x for x in tensors)


def check_tensor(name: str, x: object, dtypes: Sequence[torch.dtype], like: object) -> None:
    """Checks that x is a dense tensor of one of the dtypes, on the device of `like`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}.")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} is {x.dtype}, but must be {' or '.join(map(str, dtypes))}.")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} is sparse or nested, but must be a dense tensor.")
    if isinstance(like, Tensor) and x.device != like.device:
        raise ValueError(f"{name} is on the device {x.device}, but q is on {like.device}.")


def check_shape(name: str, x: Tensor, legend: str, *shapes: tuple[int, ...]) -> None:
    for shape in shapes:
        if x.dim() == len(shape) and x.shape == shape:
            return
    wanted = " or ".join(map(str, shapes))
    raise ValueError(f"{name} is {tuple(x.shape)}, but must be {legend} = {wanted}.")


def checked_qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q (N,L,H,E), k (N,S,G,E) and v (N,S,G,D), after autocast."""
    for name, x in ("q", q), ("k", k), ("v", v):
        check_tensor(name, x, FLOATS, None if x is q else q)
        if x.dim() != 4:
            raise ValueError(
                f"{name} is {tuple(x.shape)}, but must be 4-D: (batch, length, heads, width)."
            )
    q, k, v = autocast_inputs(q, k, v)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must share a dtype, but are {q.dtype}, {k.dtype}, {v.dtype}.")
    batch, _, heads, width = q.shape
    key_batch, keys, key_heads, key_width = k.shape
    value_batch, values, value_heads, _ = v.shape
    if key_batch != batch or key_width != width:
        check_shape("k", k, "(N, S, G, E)", (batch, keys, key_heads, width))
    if value_batch != batch or values != keys or value_heads != key_heads:
        check_shape("v", v, "(N, S, G, D)", (batch, keys, key_heads, v.shape[3]))
    if key_heads == 0 or heads == 0 or heads % key_heads:
        raise ValueError(
            f"q has {heads} heads, which must be a positive multiple of the {key_heads} of k. "
            "The layout is (batch, length, heads, width)."
        )
    return q, k, v


def checked_key_mask(key_mask: Tensor | None, k: Tensor) -> Tensor | None:
    """Bool (N,S). A single row serves every sample."""
    if key_mask is None:
        return None
    check_tensor("key_mask", key_mask, BOOL, k)
    batch, keys = k.shape[:2]
    if key_mask.dim() != 2 or key_mask.shape[0] != 1 or key_mask.shape[1] != keys:
        check_shape("key_mask", key_mask, "(N, S)", (batch, keys))
    return key_mask.expand(batch, keys)


def checked_mask(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """A 4-D mask that broadcasts to (N,H,L,S): bool, or in the dtype of sums."""
    if mask is None:
        return None
    check_tensor("mask", mask, BOOL + FLOATS, q)
    if mask.dim() not in (2, 4):
        raise ValueError(
            f"mask is {tuple(mask.shape)}, but must be 2-D (L, S) or 4-D (N, H, L, S). "
            "A 3-D mask is ambiguous: use mask[:, None] per sample, or mask[None] per head."
        )
    full = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    for size, wanted in zip(mask.shape, full[-mask.dim() :], strict=True):
        if size != wanted and size != 1:
            raise ValueError(
                f"mask is {tuple(mask.shape)}, which does not broadcast to (N, H, L, S) = {full}. "
                "For padding, pass it as key_mask."
            )
    mask = mask[None, None] if mask.dim() == 2 else mask
    return mask if mask.dtype == torch.bool else mask.to(accumulation_dtype(q.dtype))


def checked_cu_seqlens(cu_seqlens: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """Int64 boundaries on the device of q. The operator checks their values."""
    if cu_seqlens is None:
        return None
    check_tensor("cu_seqlens", cu_seqlens, (torch.int32, torch.int64), None)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(
            f"cu_seqlens is {tuple(cu_seqlens.shape)}, but must list two or more boundaries."
        )
    if q.shape[0] != 1 or q.shape[1] != k.shape[1]:
        raise ValueError(
            "cu_seqlens needs a batch of 1 and as many keys as queries, "
            f"but q is {tuple(q.shape)} and k is {tuple(k.shape)}."
        )
    if cu_seqlens.is_meta:
        check_tensor("cu_seqlens", cu_seqlens, (cu_seqlens.dtype,), q)
    # A copy: the backward pass trusts these values, and a loader may refill its buffer before then.
    return cu_seqlens.to(q.device, torch.int64, copy=True)


def checked_scale(scale: float | None, q: Tensor) -> float:
    """1/√E by default."""
    if scale is None:
        return float(max(q.shape[3], 1) ** -0.5)
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise TypeError("scale must be a number. To learn a scale, multiply q by it.")
    return float(scale)
