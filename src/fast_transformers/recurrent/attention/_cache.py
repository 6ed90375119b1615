"""A key or value cache, (N, H, T, E), that grows in amortised constant time.

A cache is a plain tensor that may be the front of a larger buffer. The room behind it belongs to
whoever extends that very tensor first. Anybody else copies, so branching from an old state is safe.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._tracing import needs_plain_torch

_MINIMUM_CAPACITY = 16

# Each cache that has not been extended yet → its buffer.
_unclaimed = WeakIdKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]


def extend(cache: Tensor, new: Tensor) -> Tensor:
    """cat([cache, new], dim=2). No entry of `cache` changes."""
    if (
        torch.compiler.is_compiling()
        or (torch.is_grad_enabled() and (cache.requires_grad or new.requires_grad))
        or cache.dtype != new.dtype
        or needs_plain_torch()
    ):
        return torch.cat([cache, new], dim=2)

    extended = lengthen(cache, new.shape[2])
    # Through .data, so that autograd does not take earlier caches to have been modified.
    extended.data[:, :, cache.shape[2] :] = new
    return extended


def lengthen(cache: Tensor, count: int) -> Tensor:
    """`cache` with `count` more positions, which the caller must fill. Not for autograd."""
    batch, heads, used, width = cache.shape
    needed = used + count
    buffer = _unclaimed.pop(cache, False)
    if buffer is False:
        # A branch or a reordered beam is likely to be copied again, so room would be wasted on it.
        buffer = cache.new_empty(batch, heads, needed, width)
        buffer[:, :, :used] = cache
    elif not _has_room(buffer, cache, needed):
        # Zeros, because pickling a cache writes out its whole buffer.
        buffer = cache.new_zeros(batch, heads, max(_MINIMUM_CAPACITY, 3 * needed // 2), width)
        buffer[:, :, :used] = cache
    extended: Tensor = buffer.narrow(2, 0, needed)
    _unclaimed[extended] = buffer
    return extended


def _has_room(buffer: Tensor, cache: Tensor, needed: int) -> bool:
    return (
        needed <= buffer.shape[2]
        and buffer.data_ptr() == cache.data_ptr()
        and buffer.is_inference() == torch.is_inference_mode_enabled()
    )
