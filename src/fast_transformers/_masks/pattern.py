"""Which keys each query may see, as structure, and how to find that in a mask's values."""

from collections.abc import Callable
from typing import NamedTuple, overload

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._support.torch_internals.tensors import ordinary

_BLOCK = 256  # Rows of a mask that are held at a time.
_HIDING = -9984.0  # The mildest bias that people write for "hidden": −10,000, in bfloat16.


class Pattern(NamedTuple):
    """Query i stands at key position i + offset, and sees the keys that all fields allow."""

    causal: bool = False
    offset: int = 0
    window: tuple[int, int] | None = None
    key_mask: Tensor | None = None  # bool (N,S)
    starts: Tensor | None = None  # bool (N,L): True at the first token of each packed sequence
    mask: Tensor | None = None  # 4-D, bool or additive: whatever has no structure
    own_keys: bool = False  # Known to be self attention, so key_mask describes the queries too.

    def matrix(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """Bool (N|1, 1, L, S): what all fields but `mask` allow."""
        allowed = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device)
        if self.causal:
            allowed.tril_(self.offset)
        if self.window is not None:
            allowed.triu_(self.offset - self.window[0]).tril_(self.offset + self.window[1])
        if self.key_mask is not None:
            allowed = allowed & self.key_mask[:, None, None]
        if self.starts is not None:
            sequence = self.starts.cumsum(1)[:, None, None]
            allowed = allowed & (sequence.mT == sequence)
        return allowed


@overload
def combined(first: Tensor | None, second: Tensor) -> Tensor: ...
@overload
def combined(first: Tensor | None, second: Tensor | None) -> Tensor | None: ...
def combined(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """One mask that does what both do. Each is bool (True may attend), a bias, or None."""
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else second.where(first, -torch.inf)
    return first.where(second, -torch.inf) if second.dtype == torch.bool else first + second


def split_mask(mask: Tensor, keys: int) -> tuple[Tensor | None, Tensor | None]:
    """A 4-D mask as (key_mask, None) if it only hides whole keys, and else as (None, mask).

    It reads one row at most, and nothing on a GPU or in a graph.
    """
    if mask.shape[1:] != (1, 1, keys) or (mask.is_floating_point() and not ordinary(mask)):
        return None, mask
    allowed = as_bools(mask)
    return (allowed[:, 0, 0], None) if allowed.dtype == torch.bool else (None, mask)


def as_bools(mask: Tensor, blocked: float = -torch.inf) -> Tensor:
    """An additive mask as bool, if each entry is 0 or at most `blocked`. Else as it is."""
    if mask.dtype == torch.bool or mask.requires_grad:
        return mask
    allowed = mask == 0
    return allowed if (allowed | (mask <= blocked)).all() else mask


def visible(mask: Tensor) -> Tensor:
    """Bool: what a mask does not hide. A float one hides with −inf, or with −10,000 and below."""
    if mask.dtype == torch.bool:
        return mask
    # A row that slopes down to there, as ALiBi does on a long text, holds a true bias.
    slopes = ((mask > _HIDING) & (mask < _HIDING / 2)).any(-1, keepdim=True)
    return ~((mask <= torch.finfo(mask.dtype).min) | ((mask <= _HIDING) & ~slopes))


def find_pattern(
    mask: Tensor, offset: int | None = 0, *, padding: bool = True, bands: bool = True
) -> Pattern | None:
    """The Pattern that allows just what a bool (N, 1, L, S) mask does, or None if there is none.

    An `offset` of None, for a cache that is partly written, looks for a causal one and its offset.
    `padding` looks for a key_mask, and `bands`, at more cost, for a window and packed sequences.
    """
    _, heads, queries, keys = mask.shape
    if mask.dtype != torch.bool or heads != 1 or not mask.numel():
        return None
    # In the commonest masks, the last query sees every real key.
    real = mask[:, 0, -1] if padding else None
    real = None if real is None or real.all() else real
    if real is None and offset is not None and mask.all():
        return Pattern(False, offset)
    if real is not None and offset is not None and torch.equal(mask[:, 0, 0], real):
        guess = Pattern(False, offset, key_mask=real)
    else:
        place = max(_last_seen(mask[:, 0, -1]) + 1 - queries, 0) if offset is None else offset
        guess = Pattern(True, place, key_mask=real)
    expected = guess.matrix(queries, keys, mask.device)
    if torch.equal(mask, expected if expected.shape == mask.shape else expected.expand_as(mask)):
        return guess if offset is not None or queries <= keys else None
    if not bands:
        return None
    real = mask.view(torch.uint8).amax(2)[:, 0].bool() if padding else None  # Quicker than `any`.
    return find_in_rows(lambda i, count: mask[:, 0, i : i + count], queries, keys, offset, real)


def find_in_rows(
    rows: Callable[[int, int], Tensor],
    queries: int,
    keys: int,
    offset: int | None,
    key_mask: Tensor | None = None,
) -> Pattern | None:
    """`find_pattern` in linear memory: `rows(start, count)` gives bool (N, count, S).

    It takes the tightest band and sequences that hold the mask, and counts what they allow. The
    rows must already hide all that `key_mask` does.
    """
    blocks = [_spans(rows(i, min(_BLOCK, queries - i))) for i in range(0, queries, _BLOCK)]
    first, last, count = torch.cat(blocks, 2)
    if key_mask is not None:  # Only padding can leave a row empty.
        first, last = first.where(count > 0, keys), last.where(count > 0, -1)
        key_mask = None if key_mask.all() else key_mask
    index = torch.arange(queries, device=first.device)
    highest = int((last - index).max())
    if offset is None:
        offset = max(highest, 0)
        if offset + queries > keys:
            return None
    left, right = max(offset + int((index - first).max()), 0), max(highest - offset, 0)

    starts = _starts(first, last, index, key_mask) if offset == 0 and queries == keys else None
    begin, end = torch.zeros_like(first), torch.full_like(last, keys)
    if starts is not None:
        begin = index.where(starts, 0).cummax(1).values
        end = (index + 1).where(starts.roll(-1, 1), keys).flip(1).cummin(1).values.flip(1)
    reach = (index + (offset + right + 1)).clamp(min=begin, max=end)
    if right == 0:
        end = reach

    def fits(low: Tensor, high: Tensor) -> bool:
        if key_mask is None:
            return torch.equal(count, high - low)
        before = pad(key_mask.cumsum(1), (1, 0))
        return torch.equal(count, before.gather(1, high) - before.gather(1, low))

    if fits(begin, end):
        return Pattern(right == 0, offset, None, key_mask, starts)
    if fits((index + (offset - left)).clamp(min=begin, max=reach), reach):
        return Pattern(right == 0, offset, (left, right), key_mask, starts)
    return None


def boundaries(starts: Tensor) -> Tensor:
    """cu_seqlens for the rows of a batch laid end to end."""
    marks = torch.cat([starts.flatten(), starts.new_ones(1)])
    if torch.compiler.is_compiling():  # A graph needs its size, so empty sequences fill the rest.
        return torch.arange(len(marks), device=marks.device).where(marks, len(marks) - 1).sort()[0]
    return marks.nonzero()[:, 0]


def sequence_starts(allowed: Tensor) -> Tensor:
    """Bool (N, L) for a mask (N, L, L): no query from there on looks at a key before it."""
    length = allowed.shape[1]
    first = allowed.byte().argmax(2).where(allowed.any(2), length)
    return first.flip(1).cummin(1).values.flip(1) >= torch.arange(length, device=allowed.device)


def _last_seen(allowed: Tensor) -> int:
    return max(allowed.any(0).nonzero()[-1:, 0].tolist(), default=-1)


def _spans(allowed: Tensor) -> Tensor:
    """(3,N,L): each row's first and last allowed key, and how many there are."""
    marks = allowed.view(torch.uint8)
    last = allowed.shape[2] - 1 - marks.flip(2).argmax(2)
    return torch.stack([marks.argmax(2), last, marks.sum(2, dtype=torch.int32)])


def _starts(first: Tensor, last: Tensor, index: Tensor, key_mask: Tensor | None) -> Tensor | None:
    """A sequence starts where no query looks across, either way, and padding is not the reason."""
    apart = first.flip(1).cummin(1).values.flip(1) >= index
    apart = apart[:, 1:] if key_mask is None else apart[:, 1:] & key_mask[:, :-1]
    if apart.any() and (apart := apart & (last.cummax(1).values < index + 1)[:, :-1]).any():
        return pad(apart, (1, 0), value=True)
    return None
