"""Argument checks. Whatever passes them is safe to hand to a kernel."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from .._support.boundaries import private_copy
from .._support.options import flag
from .._support.values import broadcasts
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


def check_tensor(
    name: str, x: object, dtypes: Sequence[torch.dtype], like: object, like_name: str = "q"
) -> None:
    """Checks that x is a dense tensor of one of the dtypes, on the device of `like`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}.")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} is {x.dtype}, but must be {' or '.join(map(str, dtypes))}.")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} is sparse or nested, but must be a dense tensor.")
    if isinstance(like, Tensor) and x.device != like.device:
        raise ValueError(
            f"{name} is on the device {x.device}, but {like_name} is on {like.device}."
        )


def check_shape(name: str, x: Tensor, legend: str, *shapes: tuple[int, ...]) -> None:
    for shape in shapes:
        if x.dim() == len(shape) and x.shape == shape:
            return
    wanted = " or ".join(map(str, shapes))
    raise ValueError(f"{name} is {tuple(x.shape)}, but must be {legend} = {wanted}.")


def checked_qkv(
    q: Tensor, k: Tensor, v: Tensor, names: tuple[str, str, str] = ("q", "k", "v")
) -> tuple[Tensor, Tensor, Tensor]:
    """q (N,L,H,E), k (N,S,G,E) and v (N,S,G,D), after autocast. A batch of 1 is expanded."""
    q_name, k_name, v_name = names
    for name, x in (q_name, q), (k_name, k), (v_name, v):
        check_tensor(name, x, FLOATS, None if x is q else q, q_name)
        if x.dim() != 4:
            raise ValueError(
                f"{name} is {tuple(x.shape)}, but must be 4-D: (batch, length, heads, width)."
            )
    q, k, v = autocast_inputs(q, k, v)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"{q_name}, {k_name} and {v_name} must share a dtype, but are {q.dtype}, {k.dtype}, "
            f"{v.dtype}."
        )
    batch, _, heads, width = q.shape
    key_batch, keys, key_heads, key_width = k.shape
    value_batch, values, value_heads, _ = v.shape
    if key_batch != batch or value_batch != batch:
        q, k, v = same_batch(q, k, v)
        batch, key_batch, value_batch = q.shape[0], k.shape[0], v.shape[0]
    if key_batch != batch or key_width != width:
        check_shape(k_name, k, "(N, S, G, E)", (batch, keys, key_heads, width))
    if value_batch != batch or values != keys or value_heads != key_heads:
        check_shape(v_name, v, "(N, S, G, D)", (batch, keys, key_heads, v.shape[3]))
    if key_heads == 0 or heads == 0 or heads % key_heads:
        raise ValueError(
            f"{q_name} has {heads} heads, which must be a positive multiple of the {key_heads} of "
            f"{k_name}. The layout is (batch, length, heads, width)."
        )
    return q, k, v


def same_batch(*tensors: Tensor) -> list[Tensor]:
    """The tensors, with any batch of 1 expanded to that of the others."""
    for other in tensors:
        if any(x.shape[0] != other.shape[0] for x in tensors) and other.shape[0] != 1:
            batch = other.shape[0]
            return [x.expand(batch, *x.shape[1:]) if x.shape[0] == 1 else x for x in tensors]
    return list(tensors)


def checked_key_mask(key_mask: Tensor | None, k: Tensor) -> Tensor | None:
    """Bool (N,S). A single row serves every sample."""
    if key_mask is None:
        return None
    check_tensor("key_mask", key_mask, BOOL, k)
    batch, keys = k.shape[:2]
    # Asking first whether it has one row would tie an exported graph to batches above 1.
    if key_mask.shape != (batch, keys) and key_mask.shape != (1, keys):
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
    if not broadcasts(mask.shape, full):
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
    return private_copy(cu_seqlens, q.device)


def checked_per_head(name: str, x: Tensor | None, q: Tensor) -> Tensor | None:
    """Contiguous (H,), in the dtype of sums."""
    if x is None:
        return None
    check_tensor(name, x, FLOATS, q)
    check_shape(name, x, "(H,)", (q.shape[2],))
    return x.to(accumulation_dtype(q.dtype)).contiguous()


def checked_alibi(alibi: Tensor | None, q: Tensor) -> Tensor | None:
    alibi = checked_per_head("alibi", alibi, q)
    if alibi is not None and alibi.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            "alibi requires a gradient, but the slopes get none. Detach them, or to learn them "
            "pass the bias as mask."
        )
    return alibi


def checked_distance_bias(table: Tensor, q: Tensor) -> Tensor:
    """(H,2R+1), in the dtype of sums."""
    check_tensor("distance_bias", table, FLOATS, q)
    if table.dim() != 2 or table.shape[0] != q.shape[2] or table.shape[1] % 2 == 0:
        raise ValueError(
            f"distance_bias is {tuple(table.shape)}, but must be (H, 2R + 1) with H = {q.shape[2]}."
        )
    return table.to(accumulation_dtype(q.dtype))


def checked_softcap(softcap: float | None) -> float | None:
    if softcap is None:
        return None
    if isinstance(softcap, bool) or not isinstance(softcap, (int, float, Real, torch.SymFloat)):
        raise TypeError(f"softcap is {softcap!r}, but must be a number or None.")
    if not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap}, but must be positive and finite, or None.")
    return float(softcap)


def checked_scale(scale: float | None, q: Tensor) -> float:
    """1/√E by default."""
    if scale is None:
        return float(max(q.shape[3], 1) ** -0.5)
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise TypeError("scale must be a number. To learn a scale, multiply q by it.")
    return float(scale)


def fold_scale(q: Tensor, scale: Tensor | float | None) -> tuple[Tensor, float | None]:
    """Queries and a plain number that give the same scores. A tensor gets its gradient this way."""
    return ((q * scale).to(q.dtype), 1.0) if isinstance(scale, Tensor) else (q, scale)


def check_flags(**flags: object) -> None:
    """Text and lists are refused, because "no" and [False] are truthy. None is False."""
    for name, value in flags.items():
        if value is not None and not isinstance(value, (bool, torch.SymBool)):
            flag(name, value)


def checked_log_decay(log_decay: Tensor | None, k: Tensor) -> Tensor | None:
    """(N,L,G,1) or (N,L,G,E)."""
    if log_decay is None:
        return None
    check_tensor("log_decay", log_decay, FLOATS, k)
    if log_decay.dim() == 4:
        check_shape("log_decay", log_decay, "(N, L, G, E)", tuple(k.shape))
        return log_decay
    check_shape("log_decay", log_decay, "(N, L, G)", tuple(k.shape[:3]))
    return log_decay.unsqueeze(3)


def checked_state(
    state: Tensor, k: Tensor, cu_seqlens: Tensor | None, legend: str, *value_width: int
) -> Tensor:
    check_tensor("state", state, FLOATS, k)
    batch, _, key_heads, width = k.shape
    rows = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if cu_seqlens is not None:
        legend = legend.replace("N", "sequences in cu_seqlens")
    check_shape("state", state, legend, (rows, key_heads, width, *value_width))
    wide = accumulation_dtype(k.dtype)
    return state if state.dtype == wide else state.to(wide)


def check_one_key_per_query(q: Tensor, k: Tensor, purpose: str) -> None:
    if q.shape[1] != k.shape[1]:
        raise ValueError(
            f"q has length {q.shape[1]} and k has length {k.shape[1]}, but {purpose} needs one "
            "key per query. Pass earlier tokens through `state`."
        )
