"""Cutting keys into blocks, and choosing some of them for each query."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import _operators
from .._support.options import whole_number
from .._support.torch_internals.modes import step_recorder
from ..backends import calls


def with_blocks(call: calls.Softmax, blocks: Any, offset: int) -> calls.Softmax:
    """The call, narrowed to the keys of each query's blocks. `blocks` is (size, count)."""
    if not isinstance(blocks, (tuple, list)) or len(blocks) != 2:
        raise TypeError(f"blocks is {blocks!r}, but must be a pair (block_size, n_blocks).")
    size, count = whole_number("block_size", blocks[0]), whole_number("n_blocks", blocks[1], 2)
    if call.first is not None:
        raise ValueError("blocks and window each choose the keys. Give only one of them.")
    q, k, mask = call.q, call.k, call.mask
    if k.shape[1] <= size * count:
        if recorder := step_recorder():
            recorder.holds_up_to(size * count)
        return call
    if mask is not None and mask.shape[2] != 1:
        raise ValueError(
            "attn_mask differs between queries, so hidden keys would sway the choice of blocks. "
            "Pass None or a causal mask. For documents in one row, use cu_seqlens."
        )
    members, spans = _layout(call, size)
    spans = spans[:, (torch.arange(q.shape[1], device=q.device) + offset).clamp(0, k.shape[1] - 1)]
    if call.last is not None:
        spans = spans[..., [0, 1, 1]]
    recent = max(count // 8, int(count > 2))
    q = -q.detach() if call.scale < 0 else q.detach()
    centres = min(-(-size // 8), 8)  # Fewer than 8 for 64 keys lose pass keys.
    choice = calls.TopBlocks(q, k.detach(), members, spans, centres, recent, count)
    (best,) = _operators.top_blocks(choice)
    return call._replace(groups=best, indices=members[:, None].expand(-1, q.shape[2], -1, -1))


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
