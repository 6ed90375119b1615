"""The keys and values of many layers as one state, for a decoder that has it to itself.

Unlike a twin's lists, it cannot branch: a step after `truncate` writes over what was cut. In
return, it grows, reorders and truncates at a cost that depends on neither layers nor keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._masks.resolving import Masks
from .._support import memory
from ..attention.context import Context
from ..backends import int8
from ..functional.int8 import cache_rows
from ..functional.stored import stored_attention

_ROOM = 64  # Positions. Capacities are multiples, so that requests can reuse each other's memory.


class Unfit(Exception):
    """Why StoredKeys cannot serve a call."""


class Shape(NamedTuple):
    """What a layer's keys and values are like."""

    heads: int
    width: int
    dtype: torch.dtype
    in_bytes: bool = False  # They are held as the rows of an int8 cache.


@dataclass(eq=False)
class StoredKeys:
    """No method changes what this one holds."""

    #: (N, capacity, layers · 2G, E): for each layer its keys' heads, and then its values'.
    buffer: Tensor
    shape: Shape
    held: int = 0  # Positions in the buffer.
    forgotten: int = 0  # Positions before those, which have left a window.
    #: Int64 (N, K): the sample of the buffer that has each of a beam's first K positions.
    owners: Tensor | None = None
    #: So many neighbouring beams read each sample of the buffer. They then cannot add to it.
    beams: int = 1

    @classmethod
    def empty(cls, batch: int, layers: int, shape: Shape) -> "StoredKeys":
        heads, width, dtype, in_bytes = shape
        if in_bytes:
            width, dtype = width + int8.SCALE_ENTRIES[torch.int8], torch.int8
        return cls(torch.empty(batch, 0, layers * 2 * heads, width, dtype=dtype), shape)

    @property
    def heads(self) -> int:
        return self.shape.heads

    @property
    def layers(self) -> int:
        return self.buffer.shape[2] // (2 * self.heads)

    @property
    def batch(self) -> int:
        return self.buffer.shape[0] * self.beams

    @property
    def length(self) -> int:
        return self.forgotten + self.held

    @property
    def nbytes(self) -> int:
        owners = 0 if self.owners is None else self.owners.nbytes
        return self.buffer.untyped_storage().nbytes() + owners

    def store(self) -> Tensor:
        """What `stored_attention` takes."""
        return self.buffer[:, : self.held]

    def layer(self, index: int) -> list[Tensor]:
        """Copies of one layer's keys and values, (N, G, held, E)."""
        parts = self._parts(index)
        if self.shape.in_bytes:
            parts = [int8.cache_values(x, self.shape.dtype) for x in parts]
        if self.owners is None:
            return [x.repeat_interleave(self.beams, 0) for x in parts]
        places = self._all_owners(), slice(None), torch.arange(self.held, device="cpu")
        return [x[places].transpose(1, 2).contiguous() for x in parts]

    def fill(self, index: int, keys: Tensor, values: Tensor) -> None:
        """Sets all that a new state holds for one layer."""
        for part, x in zip(self._parts(index), (keys, values), strict=True):
            part.copy_(cache_rows(x) if self.shape.in_bytes else x)

    def extended(self, count: int, grows: bool = True) -> "StoredKeys":
        """With `count` more positions, for the caller to fill. If it `grows`, more will follow."""
        held, buffer = self.held + count, self.buffer
        if held > buffer.shape[1]:
            buffer = self._moved(_capacity(held) if grows else held)
        return replace(self, buffer=buffer, held=held)

    def last(self, count: int) -> "StoredKeys":
        """Without the positions before the last `count`."""
        if (excess := self.held - count) <= 0:
            return self
        owners = _unless_empty(None if self.owners is None else self.owners[:, excess:])
        rest = replace(self, held=count, forgotten=self.forgotten + excess, owners=owners)
        rest.buffer = self.buffer[:, excess:]
        if excess > _capacity(count):  # A long prompt must not stay in memory.
            rest.buffer = rest._moved(_capacity(count))
        return rest

    def truncate(self, length: int) -> "StoredKeys":
        """As it was after `length` tokens."""
        if not self.forgotten <= length <= self.length:
            raise ValueError(f"length is {length}, but must be {self.forgotten} to {self.length}.")
        held = length - self.forgotten
        owners = _unless_empty(None if self.owners is None else self.owners[:, :held])
        return replace(self, held=held, owners=owners)

    def reorder(self, indices: Sequence[int]) -> "StoredKeys | None":
        """Beam i becomes beam indices[i]. None if that would take a copy of the keys."""
        batch, beams = self.batch, self.beams
        if len(indices) != batch or min(indices) < 0 or max(indices) >= batch:
            return None
        if not self.held or [i // beams for i in indices] == [i // beams for i in range(batch)]:
            return self
        if beams > 1:
            return None
        rows = torch.tensor(indices, device="cpu")
        return replace(self, owners=self._all_owners().index_select(0, rows))

    def _parts(self, index: int) -> Sequence[Tensor]:
        both = self.store().narrow(2, 2 * index * self.heads, 2 * self.heads)
        return both.transpose(1, 2).chunk(2, 1)

    def _all_owners(self) -> Tensor:
        own = torch.arange(self.batch, device="cpu")[:, None]
        if self.owners is None:
            return own.expand(-1, self.held)
        return torch.cat([self.owners, own.expand(-1, self.held - self.owners.shape[1])], 1)

    def _moved(self, capacity: int) -> Tensor:
        """Another buffer with what this holds. A head's keys lie together, as they are read."""
        batch, _, heads, width = self.buffer.shape
        buffer = memory.empty(self.buffer, (heads, batch, capacity, width)).permute(1, 2, 0, 3)
        buffer[:, : self.held] = self.store()
        return buffer


def _capacity(held: int) -> int:
    return (3 * held // 2 // _ROOM + 1) * _ROOM


def _unless_empty(owners: Tensor | None) -> Tensor | None:
    return owners if owners is not None and owners.numel() else None


class Reading(Context):
    """One layer's use of StoredKeys in one call. A twin's `prefill` takes it in place of a state.

    Args:
        tensors: The store, the owners and the key mask of `stored_attention`.
        heads: G.
        index: Of the layer among those of the store.
        positions: Int64 (N, L), of the new tokens. None in cross attention, which adds no keys.
    """

    def __init__(
        self, tensors: Sequence[Any], heads: int, index: int, positions: Tensor | None = None
    ) -> None:
        self._store, self._owners, real = tensors
        super().__init__(Masks(positions is not None, real, None))
        self.positions, self._heads = positions, range(2 * index * heads, (2 * index + 1) * heads)

    def _softmax(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if "reweigh" in options:
            raise Unfit("a patch or a listener asks for the weights of attention")
        causal, real, _ = self._masks
        options.pop("int8", None)  # The store's dtype decides.
        options |= {"owners": self._owners, "key_mask": real, "causal": causal}
        return stored_attention(q, (k, v) if causal else None, self._store, self._heads, **options)
