"""Which keys each query may see, as structure, worked out from what transformers provides."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 256  # Rows of a mask that are held at a time.


class Pattern(NamedTuple):
    """Query i stands at key position i + offset, and sees the keys that all fields allow."""

    causal: bool = False
    offset: int = 0
    window: tuple[int, int] | None = None
    key_mask: Tensor | None = None  # bool (N,S)
    starts: Tensor | None = None  # bool (N,L): True at the first token of each packed sequence
    mask: Tensor | None = None  # 4-D, bool or additive: whatever has no structure
    own_keys: bool = False  # Known to be self attention, so key_mask describes the queries too.


def find_pattern(
    rows: Callable[[int, int], Tensor], queries: int, keys: int, offset: int
) -> Pattern | None:
    """The band and packed sequences that make up a mask, or None if it is anything else.

    `rows(start, count)` gives bool (N, count, S). Masks are opaque functions, so we read them.
    """
    blocks = [_spans(rows(i, min(_BLOCK, queries - i))) for i in range(0, queries, _BLOCK)]
    first, last, count = torch.cat(blocks, 2)
    index = torch.arange(queries, device=first.device)
    position = index + offset
    left, right = int((position - first).max()), int((last - position).max())
    if min(left, right) < 0 or not torch.equal(count, last - first + 1):
        return None

    # A sequence starts where no query looks across, in either direction.
    starts = (first == index) & (last.roll(1, 1) == (index - 1) % queries)
    packed = offset == 0 and queries == keys and bool(starts[:, 1:].any())
    begin, end = torch.zeros_like(first), torch.full_like(last, keys - 1)
    if packed:
        begin = index.where(starts, 0).cummax(1).values
        end = index.where(starts.roll(-1, 1), keys - 1).flip(1).cummin(1).values.flip(1)
    in_band = (first == begin.maximum(position - left)) & (last == end.minimum(position + right))
    if not in_band.all():
        return None
    causal = right == 0
    unlimited = torch.equal(first, begin) and (causal or torch.equal(last, end))
    return Pattern(
        causal, offset, None if unlimited else (left, right), starts=starts if packed else None
    )


def _spans(allowed: Tensor) -> Tensor:
    """(3,N,L): each row's first and last allowed key, and how many there are."""
    first = allowed.byte().argmax(2)
    last = allowed.shape[2] - 1 - allowed.flip(2).byte().argmax(2)
    return torch.stack([first, last, allowed.sum(2)])


def simplified(pattern: Pattern, queries: int, keys: int) -> Pattern:
    """A ready-made matrix as bool if all it does is block, and as structure if it is causal."""
    mask = pattern.mask
    if mask is None or mask.requires_grad or not mask.numel():
        return pattern
    allowed = mask == 0 if mask.is_floating_point() else mask
    if mask.is_floating_point() and not (allowed | (mask <= torch.finfo(mask.dtype).min)).all():
        return pattern
    pattern = pattern._replace(mask=allowed)
    if not pattern.own_keys or allowed.shape[1:] != (1, queries, keys):
        return pattern
    # Only the mask tells how much of a static cache is written.
    _, last, count = _spans(allowed.any(0))
    ahead = last - torch.arange(queries, device=mask.device)
    offset = max(int(ahead.where(count > 0, 0).max()), 0)
    key_mask = allowed[:, 0].any(1)
    causal = pattern._replace(causal=True, offset=offset, key_mask=key_mask, mask=None)
    rebuilt = as_matrix(causal, queries, keys, mask.device) & key_mask[:, None, None]
    return causal if offset + queries <= keys and torch.equal(rebuilt, allowed) else pattern


def as_matrix(pattern: Pattern, queries: int, keys: int, device: torch.device) -> Tensor:
    """A 4-D bool mask of `causal`, `window` and a bool `mask` together."""
    allowed = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device)
    if pattern.causal:
        allowed = allowed.tril(pattern.offset)
    if pattern.window is not None:
        left, right = pattern.window
        allowed = allowed.triu(pattern.offset - left).tril(pattern.offset + right)
    return allowed if pattern.mask is None else allowed & pattern.mask


def boundaries(starts: Tensor) -> Tensor:
    """cu_seqlens for the rows of a batch laid end to end."""
    return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0]


def starts_of(labels: Tensor, step: int = 0) -> Tensor:
    """Bool (N,L): True at each row's first token, and where the labels do not rise by `step`."""
    return pad(labels.diff() != step, (1, 0), value=True)


def marked_starts(x: Tensor, seq_idx: Tensor | None, limits: Tensor | None) -> Tensor | None:
    """Bool (N,L) for x (N,L,...), if `seq_idx` or `cu_seq_lens_q` puts two sequences in a row."""
    if seq_idx is None and limits is None:
        return None
    batch, length = x.shape[:2]
    starts = starts_of(x.new_zeros(batch, length))
    if seq_idx is not None:
        if seq_idx.shape not in ((batch, length), (1, length)):
            raise ValueError(f"seq_idx is {tuple(seq_idx.shape)}, but must be {batch, length}.")
        starts |= starts_of(seq_idx)
    if limits is not None:
        if not (limits[0] == 0 and limits[-1] == batch * length and (limits.diff() >= 0).all()):
            raise ValueError(
                f"cu_seq_lens_q is {limits.tolist()}, but must rise from 0 to {batch * length}."
            )
        places = torch.arange(batch * length, device=x.device).view(batch, length)
        starts |= torch.isin(places, limits.to(x.device))
    return starts if starts[:, 1:].any() else None
