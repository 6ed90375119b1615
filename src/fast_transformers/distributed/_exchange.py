"""Differentiable ways to move tensors between ranks, all made of one all-to-all.

Every rank must use what it receives, even if that is empty: otherwise its backward pass would
skip an exchange that the others wait for.
"""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._shards import Group, Shards


class _AllToAll(torch.autograd.Function):
    """Sends the next sent[r] rows to rank r, and receives received[r] from it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Group) -> Any:
        ctx.way_back = received, sent, group
        output = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _all_to_all(gradient, *ctx.way_back), None, None, None


_all_to_all: Callable[[Tensor, list[int], list[int], Group], Tensor] = _AllToAll.apply


def even_split(count: int, parts: int) -> list[int]:
    """Sizes that add up to `count` and differ by at most 1."""
    return [count // parts + (part < count % parts) for part in range(parts)]


def to_heads(x: Tensor, lengths: list[int], heads: list[int], shards: Shards) -> Tensor:
    """From all heads at this rank's positions to this rank's heads at all positions."""
    return _regroup(x, 2, heads, 1, lengths, shards)


def to_positions(x: Tensor, lengths: list[int], heads: list[int], shards: Shards) -> Tensor:
    """The inverse of `to_heads`."""
    return _regroup(x, 1, lengths, 2, heads, shards)


def _regroup(
    x: Tensor, cut: int, cut_sizes: list[int], join: int, join_sizes: list[int], shards: Shards
) -> Tensor:
    """Deals out the axis `cut`, and collects the axis `join`."""
    pieces = x.split(cut_sizes, cut)
    own = pieces[shards.rank].shape
    shapes = [(*own[:join], size, *own[join + 1 :]) for size in join_sizes]
    sent, received = [piece.numel() for piece in pieces], list(map(math.prod, shapes))
    outgoing = torch.cat([piece.flatten() for piece in pieces])
    incoming = _all_to_all(outgoing, sent, received, shards.group).split(received)
    return torch.cat([flat.view(shape) for flat, shape in zip(incoming, shapes, strict=True)], join)


def with_halo(x: Tensor, left: int, right: int, shards: Shards) -> Tensor:
    """This rank's (N,S,...) keys or values, between up to `left` earlier and `right` later ones."""
    spans = list(pairwise(accumulate(shards.keys, initial=0)))

    def lent(owner: int, reader: int) -> range:
        """The owner's positions, counted from its first, that lie in the reader's halo."""
        (start, end), (first, last) = spans[owner], spans[reader]
        if owner == reader:
            return range(0)
        return range(max(start, first - left) - start, min(end, last + right) - start)

    sent = [lent(shards.rank, reader) for reader in range(len(spans))]
    received = [len(lent(owner, shards.rank)) for owner in range(len(spans))]
    positions = torch.tensor([i for part in sent for i in part], dtype=torch.int64, device=x.device)
    rows = x.index_select(1, positions).transpose(0, 1)
    halo = _all_to_all(rows, list(map(len, sent)), received, shards.group).transpose(0, 1)
    before = sum(received[: shards.rank])
    return torch.cat([halo[:, :before], x, halo[:, before:]], 1)
