"""A state answers for itself: how it is reordered and truncated, and what memory it takes.

Users hold plain lists of tensors, which they may store, slice and rebuild. So whatever makes a
tensor leaves a note on its memory, which no copy or pickle has. A tensor without one is taken for a
summary, which is right for any: it is copied to be reordered, and cannot be truncated.
"""

from collections.abc import Callable, Sequence
from itertools import filterfalse
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._replay.cache import selected, time_axis
from .._support.torch_internals.tensors import version
from .._support.torch_internals.tracing import is_eager
from ..functional.block_steps import is_summaries
from .steps import PADDING, with_padding

#: Given a tensor of a state and a count of tokens, what that tensor was after so many.
Rewind: TypeAlias = Callable[[Tensor, int], Tensor]


def _notes(x: Tensor) -> dict[str, Any]:
    return vars(x.untyped_storage()) if type(x) is Tensor and is_eager() else {}


def as_history(x: Tensor) -> Tensor:
    """Notes that x has an entry for each token so far."""
    _notes(x)["_rewind"] = _first_entries
    return x


def as_count(x: Tensor) -> Tensor:
    """Notes that x is the number of tokens so far."""
    _notes(x)["_rewind"] = torch.full_like
    return x


def _first_entries(x: Tensor, length: int) -> Tensor:
    return x.narrow(time_axis(x), 0, length)


class LayerState(NamedTuple):
    """One attention layer's state. The summaries of blocks need no rewind: they are made anew."""

    tensors: list[Tensor]
    rewinds: Sequence[Rewind | None]

    @classmethod
    def after_prefill(cls, tensors: list[Tensor]) -> "LayerState":
        return cls(tensors, [_notes(x).get("_rewind") for x in tensors if not is_summaries(x)])

    def after_steps(self, tensors: list[Tensor]) -> "LayerState":
        """A step leaves no notes, since it keeps the same kinds of tensors."""
        return LayerState(tensors, self.rewinds)

    @property
    def can_truncate(self) -> bool:
        return all(self.rewinds)

    def truncate(self, length: int) -> "LayerState":
        """As it was after `length` tokens. It copies no keys."""
        pairs: Any = zip(self.rewinds, filterfalse(is_summaries, self.tensors), strict=True)
        return self.after_steps([rewind(x, length) for rewind, x in pairs])

    def memory(self) -> dict[int, int]:
        """The bytes at each address. States may share them."""
        return {x.data_ptr(): x.nbytes() for x in map(Tensor.untyped_storage, self.tensors)}


def reordered(x: Tensor, rows: Tensor) -> Tensor:
    """Samples `rows` of any tensor of a state."""
    chosen = selected(x, rows.to(x.device))
    return _with_padding_of(x, chosen, rows) if hasattr(x, PADDING) else chosen


def is_memory(state: Sequence[Any]) -> bool:
    """Whether these are the keys and values of a cross attention, which no step changes."""
    return len(state) == 2 and hasattr(state[0], PADDING) and isinstance(state[1], Tensor)


def reordered_memory(keys: Tensor, values: Tensor, rows: Tensor) -> list[Tensor]:
    """The beams of a text have equal samples. While they only trade places, none is copied."""
    return [
        _with_padding_of(keys, _reordered_copies(keys, rows), rows),
        _reordered_copies(values, rows),
    ]


def _with_padding_of(keys: Tensor, chosen: Tensor, rows: Tensor) -> Tensor:
    real = getattr(keys, PADDING)
    return with_padding(chosen, None if real is None else reordered(real, rows))


def _reordered_copies(x: Tensor, rows: Tensor) -> Tensor:
    """The result notes which sample each of its own is a copy of, until it is edited in place."""
    if not (is_eager() and rows.is_cpu):
        return x.index_select(0, rows.to(x.device))
    noted, origins = _notes(x).get("_origins", (None, None))
    if noted != _condition(x):
        noted, origins = None, torch.arange(len(x), device="cpu")
    chosen_origins = origins.index_select(0, rows)
    if noted is not None and chosen_origins.equal(origins):
        return x
    with_gradients = torch.is_grad_enabled()
    # An inference tensor would not count its edits.
    with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        chosen = x.index_select(0, rows.to(x.device))
    if version(chosen) is not None:
        _notes(chosen)["_origins"] = _condition(chosen), chosen_origins
    return chosen


def _condition(x: Tensor) -> tuple[Any, ...]:
    return version(x), x.shape, x.stride(), x.storage_offset(), x.dtype
