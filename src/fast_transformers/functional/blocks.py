"""Cutting keys into blocks, and choosing some of them for each query."""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import _operators
from .._masks.pattern import Pattern, boundaries, find_pattern, sequence_starts, visible
from .._support.options import whole_number
from .._support.torch_internals.modes import step_recorder
from .._support.torch_internals.tracing import is_eager
from .._support.values import MaskError
from ..backends import calls
from .weights import repeat_heads


def centre_count(size: int) -> int:
    return min(-(-size // 8), 8)  # Fewer than 8 for 64 keys lose pass keys.


def recent_count(count: int) -> int:
    return max(count // 8, int(count > 2))


def checked_blocks(blocks: Any) -> tuple[int, int]:
    if not isinstance(blocks, (tuple, list)) or len(blocks) != 2:
        raise TypeError(f"blocks is {blocks!r}, but must be a pair (block_size, n_blocks).")
    return whole_number("block_size", blocks[0]), whole_number("n_blocks", blocks[1], 2)


def with_blocks(call: calls.Softmax, blocks: Any, offset: int) -> calls.Softmax:
    """The call, narrowed to the keys of each query's blocks. `blocks` is (size, count)."""
    size, count = checked_blocks(blocks)
    if call.first is not None:
        raise ValueError("blocks and window each choose the keys. Give only one of them.")
    if call.k.shape[1] <= size * count:
        if recorder := step_recorder():
            recorder.holds_up_to(call.k, size * count)
        return call
    if call.mask is not None and call.mask.shape[2] != 1:
        choosing = call = _as_structure(call, call.mask, offset)
    else:
        choosing = call if call.mask is None else _without_hidden_keys(call, call.mask)
    batch, _, heads, _ = call.q.shape
    best, members = _choose(choosing, size, count, offset)
    if choosing.q.shape[2] != heads:
        best, members = (x.view(batch, heads, *x.shape[2:]) for x in (best, members))
    return call._replace(groups=best, indices=members.expand(-1, heads, -1, -1))


def _as_structure(call: calls.Softmax, mask: Tensor, offset: int) -> calls.Softmax:
    """The call without a mask that says no more than causality, padding and packing can.

    All queries share a block's summary, so a key cannot be left out of it for some of them.
    The only mask that stays is (N,1,L,1), to blank padded queries.
    """
    allowed, found, asking = visible(mask), None, None
    can_pack = call.cu_seqlens is None and len(call.q) == 1
    only_hides = mask.dtype == torch.bool or not mask.requires_grad
    if is_eager() and only_hides and (allowed is mask or not mask[allowed].any()):
        allowed = allowed.expand(-1, -1, -1, call.k.shape[1])
        allowed = allowed if call.last is None else allowed.tril(call.last)
        if (allowed == allowed[:, :1]).all():
            allowed = allowed[:, :1].contiguous()
            found, asking = _with_padded_queries(allowed, offset, can_pack)
            found = found or find_pattern(allowed, offset)
    if found is None or found.window is not None or not (found.starts is None or can_pack):
        raise MaskError(
            "attn_mask differs between queries in more than causality and padding, so hidden keys "
            "would sway the choice of blocks. For documents in one row, use cu_seqlens, and for a "
            "window, local attention."
        )
    return call._replace(
        mask=asking,
        last=offset if found.causal else call.last,
        key_mask=_both(call, found.key_mask),
        cu_seqlens=call.cu_seqlens if found.starts is None else boundaries(found.starts),
    )


def _with_padded_queries(
    allowed: Tensor, offset: int, can_pack: bool
) -> tuple[Pattern | None, Tensor | None]:
    """If some queries of a mask (N,1,L,S) see no key: the pattern of the rest, and their places.

    The second is None where the pattern itself leaves those queries no key.
    """
    (queries, keys), marks = allowed.shape[2:], allowed.view(torch.uint8)
    if not queries or (asking := marks.amax(3, keepdim=True).bool()).all():
        return None, None
    real = marks.amax(2)[:, 0].bool()
    packings: list[Tensor | None] = [None]
    if can_pack and queries == keys and offset == 0:
        packings.append(pad((sequence_starts(allowed[:, 0]) & real)[:, 1:], (1, 0), value=True))
    for starts, causal in product(packings, (False, True)):
        guess = Pattern(causal, offset, key_mask=real, starts=starts)
        matrix = guess.matrix(queries, keys, allowed.device)
        if torch.equal(allowed, matrix & asking):
            return guess, None if torch.equal(allowed, matrix) else asking
    return None, None


def _without_hidden_keys(call: calls.Softmax, mask: Tensor) -> calls.Softmax:
    """For the choice alone: what a mask (N,H,1,S) hides is padding.

    If the mask has an axis of heads, each head becomes a sample.
    """
    (batch, _, heads, _), allowed = call.q.shape, visible(mask)[:, :, 0]
    if allowed.shape[1] == 1:
        return call._replace(key_mask=_both(call, allowed[:, 0]))
    allowed = allowed if call.key_mask is None else allowed & call.key_mask[:, None]
    q, k = (repeat_heads(x, heads).transpose(1, 2).flatten(0, 1)[:, :, None] for x in call[:2])
    return call._replace(q=q, k=k, key_mask=allowed.expand(batch, heads, k.shape[1]).flatten(0, 1))


def _both(call: calls.Softmax, real: Tensor | None) -> Tensor | None:
    """The call's key_mask, narrowed by another."""
    if real is None:
        return call.key_mask
    return real.expand(call.k.shape[:2]) if call.key_mask is None else real & call.key_mask


def _choose(call: calls.Softmax, size: int, count: int, offset: int) -> tuple[Tensor, Tensor]:
    """Each query's blocks (N,H,L,count), and each block's keys (N,1,C,size)."""
    q, k = call.q, call.k
    members, spans = _layout(call, size)
    spans = spans[:, (torch.arange(q.shape[1], device=q.device) + offset).clamp(0, k.shape[1] - 1)]
    if call.last is not None:
        spans = spans[..., [0, 1, 1]]
    q = -q.detach() if call.scale < 0 else q.detach()
    centres, recent = centre_count(size), recent_count(count)
    choice = calls.TopBlocks(q, k.detach(), members, spans, centres, recent, count)
    return _operators.top_blocks(choice)[0], members[:, None]


def _layout(call: calls.Softmax, size: int) -> tuple[Tensor, Tensor]:
    """`members` and `spans` of TopBlocks, for each key. Only real tokens fill blocks."""
    batch, length = call.k.shape[:2]
    places = torch.arange(length, device=call.k.device)
    real = places.new_ones(1, length) if call.key_mask is None else call.key_mask.long()
    bounds = places.new_tensor([0, length]) if call.cu_seqlens is None else call.cu_seqlens
    owners = (torch.bucketize(places, bounds, right=True) - 1).clamp(0, len(bounds) - 2)
    before = pad(real.cumsum(1), (1, 0))
    at_bounds = before[:, bounds.clamp(0, length)]
    firsts = pad(((at_bounds.diff() + size - 1) // size).cumsum(1), (1, 0))
    first, last = firsts[:, owners], firsts[:, owners + 1] - 1
    slots = first * size + before[:, :-1] - at_bounds[:, owners]
    room = (length // size + len(bounds) - 1) * size
    members = places.new_full((len(real), room + 1), -1)
    members = members.scatter(
        1, slots.where(real > 0, room).clamp(0, room), places.expand_as(slots)
    )
    spans = torch.stack([first, (slots // size).minimum(last), last], 2)
    return members[:, :room].unflatten(1, (-1, size)).expand(batch, -1, -1), spans.expand(
        batch, -1, -1
    )
