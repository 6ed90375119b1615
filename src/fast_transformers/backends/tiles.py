"""A packed or windowed softmax call as a few ordinary ones, each with a batch of many short runs.

A GPU then needs no loop over sequences or along the window. With window=(1, 0), tiles of 2 queries:

    1 . . .        tile 0    . 1 .        tile 1    1 1 .
    1 1 . .                  . 1 1                  . 1 1
    . 1 1 .
    . . 1 1
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._support import devices
from .calls import Softmax, sequences

FEWEST_ROWS = 32
_LEAST_FILL = 2 / 3  # A sequence shares a batch only with those that pad it less than this much.


class Runs(NamedTuple):
    """T runs of consecutive positions, filled up to one size."""

    positions: Tensor  # (T, size); a filler repeats one that is real
    real: Tensor  # bool (T, size)

    @classmethod
    def of(cls, starts: Tensor, size: int, stops: Tensor | int) -> "Runs":
        wanted = starts + torch.arange(size, device=starts.device)
        positions = wanted.clamp(min=0).clamp(max=stops - 1)
        return cls(positions, positions == wanted)

    def take(self, x: Tensor) -> Tensor:
        """(N, L, ...) to (N·T, size, ...), with zeros for fillers."""
        taken = torch.unflatten(
            x.index_select(1, self.positions.flatten()), 1, self.positions.shape
        )
        return taken.masked_fill(~self.real[(..., *[None] * (x.dim() - 2))], 0).flatten(0, 1)


class Tiles(NamedTuple):
    """Runs of queries, each with the run of keys that it might see."""

    queries: Runs
    keys: Runs
    shift: int  # A tile's first key minus its first query.
    sees_fillers: bool  # Whether only a mask keeps real queries from filler keys.

    def of(self, call: Softmax) -> Softmax:
        """The call whose samples are the tiles of each sample."""
        key_mask = call.key_mask
        if key_mask is None and self.sees_fillers:
            key_mask = call.k.new_ones(call.k.shape[:2], dtype=torch.bool)
        return call._replace(
            q=self.queries.take(call.q),
            k=self.keys.take(call.k),
            v=self.keys.take(call.v),
            mask=None if call.mask is None else self._mask(call.mask, call.q.shape[0]),
            key_mask=None if key_mask is None else self.keys.take(key_mask),
            cu_seqlens=None,
            first=None if call.first is None else call.first - self.shift,
            last=None if call.last is None else call.last - self.shift,
            offset=call.offset - self.shift,
        )

    def _mask(self, mask: Tensor, batch: int) -> Tensor:
        rows, columns = (
            positions if size != 1 else torch.zeros_like(positions[:, :1])
            for (positions, _), size in zip(self[:2], mask.shape[2:], strict=True)
        )
        tiles = mask[:, :, rows[:, :, None], columns[:, None]].transpose(1, 2)
        return tiles.expand(batch, -1, -1, -1, -1).flatten(0, 1)


def _by_length(cu_seqlens: Tensor, call: Softmax) -> list[Tiles]:
    """One batch for all sequences of about the same length. Host and device sort them alike."""
    lengths = sorted(stop - start for start, stop in sequences(cu_seqlens, call.q.shape[1]))
    order = cu_seqlens.diff().argsort(stable=True)[:, None]
    starts, stops = cu_seqlens[order], cu_seqlens[order + 1]
    looks_ahead = call.last is None or call.last > 0
    found, end = [], len(lengths)
    while end and (longest := lengths[end - 1]):
        begin = bisect_right(lengths, longest * _LEAST_FILL)
        runs = Runs.of(starts[begin:end], longest, stops[begin:end])
        found.append(Tiles(runs, runs, 0, looks_ahead and lengths[begin] < longest))
        end = begin
    return found


def _along_window(call: Softmax, first: int, reach: int) -> list[Tiles]:
    length, rows = call.q.shape[1], max(reach, FEWEST_ROWS)
    if length <= 2 * rows:
        return []
    starts = torch.arange(0, length, rows, device=call.q.device)[:, None]
    keys = Runs.of(starts + first, rows + reach, call.k.shape[1])
    return [Tiles(Runs.of(starts, rows, length), keys, first, True)]


def tilings(call: Softmax) -> list[Tiles]:
    """Tiles that hold each query once; none if the call is best left as it is."""
    if not devices.in_bulk(call.q) or call.indices is not None or not call.k.shape[1]:
        return []
    if call.cu_seqlens is not None:
        return _by_length(call.cu_seqlens, call)
    if call.first is not None and call.last is not None:
        return _along_window(call, call.first, call.last - call.first + 1)
    return []


def untiled(pieces: Sequence[Tensor], tilings: Sequence[Tiles], call: Softmax) -> Tensor:
    """Contiguous (N, L, ...) from a result (N·T, rows, ...) for each of the `tilings` of a call."""
    batch, length = call.q.shape[:2]
    places = [torch.where(x.queries.real, x.queries.positions, length).flatten() for x in tilings]
    slots = torch.cat(places).argsort()[:length]  # The fillers come last.
    rows = [
        piece.reshape(batch, place.shape[0], *piece.shape[2:])
        for piece, place in zip(pieces, places, strict=True)
    ]
    return (rows[0] if len(rows) == 1 else torch.cat(rows, 1)).index_select(1, slots)
