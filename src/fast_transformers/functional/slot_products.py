"""Products with an L × S matrix of which each row keeps only a few slots.

`Band` and `Listed` say which key j(i, p) sits in slot p of query i. They offer three products,
each of which is a derivative of the others. Tensors are (N, H, length, width). All three work in
blocks, so they need little more memory than their result.

    dot(x, y)[i, p]  = x_i · y_j(i,p)
    gather(w, y)[i]  = Σ_p w_ip y_j(i,p)
    scatter(w, x)[j] = Σ w_ip x_i over the slots that hold j
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isqrt

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._support import devices
from .checks import accumulation_dtype

_BAND_BLOCK = 64  # Queries per product on a CPU; more would be wasted outside the band.
_GATHERED_ELEMENTS = 2**18  # One block of gathered rows stays in the cache.


def _dtypes(a: Tensor, b: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """The dtype of a product, and the one it is summed in."""
    dtype = torch.promote_types(a.dtype, b.dtype)
    return dtype, accumulation_dtype(dtype)


@dataclass
class Band:
    """j(i, p) = i − slots // 2 + p. Slots that fall outside the keys count as zero."""

    n_queries: int
    n_keys: int
    slots: int

    def keys(self, device: torch.device) -> Tensor:
        """j(i, p) as a matrix (L, slots)."""
        first = torch.arange(self.n_queries, device=device) - self.slots // 2
        return first[:, None] + torch.arange(self.slots, device=device)

    def dot(self, x: Tensor, y: Tensor) -> Tensor:
        dtype, wide = _dtypes(x, y)
        out = x.new_empty((*x.shape[:3], self.slots), dtype=dtype)
        for rows, keys, margins in self._blocks(x):
            tile = x[:, :, rows].to(wide) @ y[:, :, keys].to(wide).mT
            out[:, :, rows] = self._diagonals(pad(tile, margins) if any(margins) else tile)
        return out

    def gather(self, w: Tensor, y: Tensor) -> Tensor:
        dtype, wide = _dtypes(w, y)
        out = y.new_empty((*w.shape[:3], y.shape[3]), dtype=dtype)
        for rows, keys, margins in self._blocks(w):
            out[:, :, rows] = self._tile(w[:, :, rows].to(wide), margins) @ y[:, :, keys].to(wide)
        return out

    def scatter(self, w: Tensor, x: Tensor) -> Tensor:
        dtype, wide = _dtypes(w, x)
        out = x.new_zeros((*x.shape[:2], self.n_keys, x.shape[3]), dtype=wide)
        for rows, keys, margins in self._blocks(w):
            tile = self._tile(w[:, :, rows].to(wide), margins)
            out[:, :, keys].add_(tile.mT @ x[:, :, rows].to(wide))
        return out.to(dtype)

    def _blocks(self, x: Tensor) -> Iterator[tuple[slice, slice, tuple[int, int]]]:
        """Queries, the keys that they reach, and how far they reach past either end."""
        step = max(_BAND_BLOCK, isqrt(devices.budget(x, 0) // max(1, x.shape[0] * x.shape[1])) // 2)
        for start in range(0, self.n_queries, step):
            stop = min(start + step, self.n_queries)
            first, width = start - self.slots // 2, stop - start + self.slots - 1
            low = max(first, 0)
            high = max(low, min(first + width, self.n_keys))
            yield slice(start, stop), slice(low, high), (low - first, first + width - high)

    def _diagonals(self, tile: Tensor) -> Tensor:
        """The view [r, p] ↦ tile[r, r + p] of a contiguous tile."""
        return tile.flatten(2).unfold(2, self.slots, tile.shape[3] + 1)

    def _tile(self, w: Tensor, margins: tuple[int, int]) -> Tensor:
        """Slots (N, H, rows, slots) laid out as a dense matrix over the keys that they reach."""
        width = w.shape[2] + self.slots - 1
        tile = w.new_zeros((*w.shape[:3], width))
        self._diagonals(tile).copy_(w)
        return tile[..., margins[0] : width - margins[1]]


@dataclass
class Listed:
    """j(i, p) = indices[i, p], or indices[groups[i], p]. A query without a group has no keys."""

    n_keys: int
    indices: Tensor
    groups: Tensor | None = None

    def dot(self, x: Tensor, y: Tensor) -> Tensor:
        dtype, wide = _dtypes(x, y)
        out = x.new_zeros((*x.shape[:3], self.indices.shape[3]), dtype=dtype)
        queries, keys = x.flatten(0, 2), y.flatten(0, 2)
        for rows, slots in self._blocks(x.shape[3]):
            products = _rows(queries, rows[:, None], wide) @ _rows(keys, slots, wide).mT
            out.flatten(0, 2).index_copy_(0, rows, products[:, 0].to(dtype))
        return out

    def gather(self, w: Tensor, y: Tensor) -> Tensor:
        dtype, wide = _dtypes(w, y)
        out = y.new_zeros((*w.shape[:3], y.shape[3]), dtype=dtype)
        weights, values = w.flatten(0, 2), y.flatten(0, 2)
        for rows, slots in self._blocks(y.shape[3]):
            sums = _rows(weights, rows[:, None], wide) @ _rows(values, slots, wide)
            out.flatten(0, 2).index_copy_(0, rows, sums[:, 0].to(dtype))
        return out

    def scatter(self, w: Tensor, x: Tensor) -> Tensor:
        dtype, wide = _dtypes(w, x)
        out = x.new_zeros((*x.shape[:2], self.n_keys, x.shape[3]), dtype=wide)
        weights, queries = w.flatten(0, 2), x.flatten(0, 2)
        for rows, slots in self._blocks(x.shape[3]):
            terms = _rows(weights, rows, wide)[:, :, None] * _rows(queries, rows, wide)[:, None]
            out.flatten(0, 2).index_add_(0, slots.flatten(), terms.flatten(0, 1))
        return out.to(dtype)

    def _blocks(self, width: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Queries (n,) and their keys (n, slots), numbered through all samples and heads."""
        n_lists, slots = self.indices.shape[2:]
        indices = self.indices.flatten(0, 2)
        if self.groups is None:
            rows = lists = torch.arange(len(indices), device=indices.device)
        else:
            groups = self.groups.flatten()
            rows = ((groups >= 0) & (groups < n_lists)).nonzero()[:, 0]
            lists = rows // self.groups.shape[2] * n_lists + groups[rows]
        step = max(1, devices.budget(indices, _GATHERED_ELEMENTS) // max(1, slots * width))
        for start in range(0, len(rows), step):
            chosen = lists[start : start + step]
            first_key = chosen // n_lists * self.n_keys
            yield rows[start : start + step], indices.index_select(0, chosen) + first_key[:, None]


def _rows(table: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    """table[indices], by a faster route."""
    return table.index_select(0, indices.flatten()).view(*indices.shape, table.shape[1]).to(dtype)


def dot_gradients(
    slots: Band | Listed, x: Tensor, y: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `slots.dot(x, y)`."""
    return slots.gather(grad, y), slots.scatter(grad, x)


def gather_gradients(
    slots: Band | Listed, w: Tensor, y: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `slots.gather(w, y)`."""
    return slots.dot(grad, y), slots.scatter(w, grad)
