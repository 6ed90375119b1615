"""Keys or values (N, H, T, E), or their mask (N, T), that grow in amortised constant time.

A cache is a plain tensor that may be part of a larger buffer. The room behind it belongs to whoever
extends that very view first. Anybody else copies, so branching from an old state is safe.
"""

import torch
from torch import Tensor

from .._support.torch_internals.modes import step_recorder
from .._support.torch_internals.tracing import is_eager, needs_plain_torch

_MINIMUM_CAPACITY = 16


def time_axis(cache: Tensor) -> int:
    return cache.dim() // 2


def last(cache: Tensor, count: int) -> Tensor:
    """The last `count` positions, or all if there are fewer."""
    axis = time_axis(cache)
    size = cache.shape[axis]
    if torch.compiler.is_compiling():
        # A slice would tie the graph to whether the cache has filled its window yet.
        count = min(count, size)
        return cache.index_select(axis, torch.arange(count, device=cache.device) + (size - count))
    return cache if size <= count else cache.narrow(axis, size - count, count)


def extend(cache: Tensor, new: Tensor, kept: int | None = None) -> Tensor:
    """`cache` and then `new`, or only the last `kept` positions. No entry of `cache` changes."""
    if recorder := step_recorder():
        return recorder.extend(cache, new, kept)  # type: ignore[no-any-return]
    axis = time_axis(cache)
    count = new.shape[axis]
    if (
        torch.compiler.is_compiling()
        or (torch.is_grad_enabled() and (cache.requires_grad or new.requires_grad))
        or cache.dtype != new.dtype
        or type(cache) is not Tensor
        or needs_plain_torch()
    ):
        joined = torch.cat([cache, new], axis)
        return joined if kept is None else last(joined, kept)
    extended = lengthen(cache, count, kept)
    # Through .data, so that autograd does not take earlier caches to have been modified.
    extended.data.narrow(axis, extended.shape[axis] - count, count).copy_(new)
    return extended


def growable(cache: Tensor) -> Tensor:
    """Notes that a fresh copy is no branch, so that the first step already leaves it room."""
    if is_eager() and type(cache) is Tensor and not needs_plain_torch():
        vars(cache.untyped_storage())["_room_behind"] = {(0, cache.stride(), *cache.shape): 0}
    return cache


def keep_up(entries: Tensor, cache: Tensor, every: int) -> Tensor:
    """`entries` has one for `every` positions of `cache`, which has just been extended by one.

    The caller must fill the last entry if that is new. Not for autograd.
    """
    if recorder := step_recorder():
        return recorder.keep_up(entries, cache, every)  # type: ignore[no-any-return]
    return entries if cache.shape[time_axis(cache)] % every else lengthen(entries, 1)


def selected(x: Tensor, rows: Tensor) -> Tensor:
    """Samples `rows` of x. If that is a growing cache, there is room for the next step."""
    is_plain = is_eager() and type(x) is Tensor and not x.requires_grad
    if not (is_plain and x.dim() == 4 and "_room_behind" in vars(x.untyped_storage())):
        return x.index_select(0, rows)
    _, heads, used, width = x.shape
    buffer = x.new_empty(len(rows), heads, used + 1, width)
    buffer[:, :, used] = 0
    chosen = torch.index_select(x, 0, rows, out=buffer[:, :, :used])
    vars(chosen.untyped_storage())["_room_behind"] = {(0, chosen.stride(), *chosen.shape): 1}
    return chosen


def lengthen(cache: Tensor, count: int, kept: int | None = None) -> Tensor:
    """`extend` by `count` ≤ `kept` positions, which the caller must fill. Not for autograd."""
    shape, strides, start = [*cache.shape], cache.stride(), cache.storage_offset()
    axis = len(shape) // 2
    # A note on the storage, unlike one on the tensor, is neither pickled nor copied.
    claims = cache.untyped_storage().__dict__.setdefault("_room_behind", {})
    room = claims.pop((start, strides, *shape), None)
    used = shape[axis]
    needed = shape[axis] = used + count if kept is None else min(used + count, kept)
    dropped = used + count - needed
    if room and room >= count and cache.is_inference() == torch.is_inference_mode_enabled():
        start += dropped * strides[axis]
        claims[(start, strides, *shape)] = room - count
        return cache.as_strided(shape, strides, start)
    # A branch or a reordered beam is likely to be copied again, so room would be wasted on it.
    capacity = needed if room is None else max(0 if kept else _MINIMUM_CAPACITY, 3 * needed // 2)
    buffer = cache.new_empty([*shape[:axis], capacity, *shape[axis + 1 :]])
    if capacity > needed:  # Pickling a cache writes out its whole buffer.
        buffer.narrow(axis, needed, capacity - needed).zero_()
    extended = buffer.narrow(axis, 0, needed)
    extended.narrow(axis, 0, used - dropped).copy_(cache.narrow(axis, dropped, used - dropped))
    claim = {(0, extended.stride(), *shape): capacity - needed}
    extended.untyped_storage().__dict__["_room_behind"] = claim
    return extended
