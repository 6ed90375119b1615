"""Rotary positions (Su et al. 2021)."""

import math
from typing import Any

import torch
from torch import Tensor

from .._replay.functions import beforehand
from .._support.torch_internals.tensors import ordinary
from ..backends import native
from .checks import accumulation_dtype
from .dense import suits_kernel
from .frequencies import frequencies

# torch 2.9 skips its guard on a float that was fixed, and would keep old frequencies. It must fail.
_GUARDED = (int, float) if torch.__version__ >= "2.13" else (int,)


def token_positions(
    sequence: Tensor, real: Tensor | None, cu_seqlens: Tensor | None = None
) -> Tensor:
    """Int64 (N or 1, L): how many real tokens of its own sequence precede each of (N, L, ...)."""
    length = sequence.shape[1]
    shape = 1 if real is None else real.shape[0], length
    return beforehand(_counts, length, sequence.device, real, cu_seqlens, shape=shape)


def _counts(
    length: int, device: torch.device, real: Tensor | None, cu_seqlens: Tensor | None
) -> Tensor:
    places = torch.arange(length, device=device)
    positions = places[None] if real is None else real.long().cumsum(1) - real.long()
    if cu_seqlens is None:
        return positions
    # The attention refuses bad boundaries. Until then, they must only not index out of range.
    owners = (torch.bucketize(places, cu_seqlens, right=True) - 1).clamp(min=0)
    return positions - positions[:, cu_seqlens[owners].clamp(0, length - 1)]


def checked_positions(positions: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Int64 (N or 1, L), for the queries and keys (N, L, H, E) of self attention."""
    fits = positions.dim() == 2 and (positions.shape[0] == q.shape[0] or positions.shape[0] == 1)
    if not fits or not positions.shape[1] == q.shape[1] == k.shape[1]:
        raise ValueError(
            f"positions is {tuple(positions.shape)}, but must be (N or 1, L), for as many queries "
            f"as keys. These are {tuple(q.shape[:2])} and {tuple(k.shape[:2])}."
        )
    if positions.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"positions is {positions.dtype}, but must be int32 or int64.")
    return positions if positions.dtype is torch.int64 else positions.long()


def turned_channels(width: int, base: float, fraction: float) -> int:
    """How many of a head's first channels are rotated."""
    if not base > 0:
        raise ValueError(f"rotary_base is {base}, but must be above 0.")
    if not 0 < fraction <= 1:
        raise ValueError(f"rotary_fraction is {fraction}, but must be above 0 and at most 1.")
    turned = int(width * fraction)
    if turned % 2 or not turned:
        share = "" if fraction == 1 else f"rotary_fraction {fraction} of "
        raise ValueError(f"rotary turns pairs of channels, but {share}a head has {turned} of them.")
    return turned


def _angles(positions: Tensor, turns: tuple[float, ...]) -> Tensor:
    """Float64 (..., 1, half), within ±π. Float32 would lose a thousandth by position 10,000."""
    positions = positions.cpu() if positions.is_mps else positions  # MPS has no float64.
    whole = positions[..., None, None] * positions.new_tensor(turns, dtype=torch.float64)
    return (whole - whole.round()) * math.tau


def _fixed(option: Any) -> Any:
    """A value to cache frequencies by: neither a tensor, nor a compiler's symbol for a number."""
    if isinstance(option, Tensor):
        return option.item()
    if torch.compiler.is_dynamo_compiling() and isinstance(option, _GUARDED):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(option)
    return option


def rotate(
    positions: Tensor,
    *tensors: Tensor,
    base: float = 10_000.0,
    fraction: float = 1.0,
    scaling: dict[str, Any] | None = None,
    again: bool = False,
) -> list[Tensor]:
    """Turn channels (c, c + R/2) of each (..., H, E) tensor by position · base^(−2c/R).

    R = fraction · E. Later channels stay as they are. `scaling` changes the frequencies and may
    lengthen the result, though not if it is turned `again`.
    """
    base = _fixed(base)
    half = turned_channels(_fixed(tensors[0].shape[-1]), base, _fixed(fraction)) // 2
    items = None if scaling is None else tuple((key, _fixed(x)) for key, x in scaling.items())
    turns, gain = frequencies(half, base, items)
    gain = 1.0 if again else gain
    q, k = tensors[0].shape, tensors[-1].shape
    if suits_kernel(*tensors) and ordinary(positions) and positions.dtype is torch.int64:
        fits = len(tensors) <= 2 and len(q) in (3, 4) and (q[:-2], q[-1]) == (k[:-2], k[-1])
        if fits and tensors[0].dtype is tensors[-1].dtype:
            return native.rotate(
                tensors, half, positions=positions.expand(q[:-2]), turns=turns, gain=gain
            )
    dtype = accumulation_dtype(tensors[0].dtype)
    angles = _angles(positions, turns).to(positions.device, dtype)
    cos, sin = angles.cos() * gain, angles.sin() * gain
    rotated = []
    for x in tensors:
        a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
        turned = a * cos - b * sin, a * sin + b * cos, rest.to(dtype)
        rotated.append(torch.cat(turned, dim=-1).to(x.dtype))
    return rotated
