"""A step as kernel calls, and what must be true and be allocated to make them again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from ..._support.torch_internals.tensors import ordinary
from ...backends import native
from ..cache import lengthen, time_axis
from ._guard import Guard

#: Programs unpack a cross attention's state into two tensors, so its key mask rides on the first.
PADDING = "_real_keys"

_kind = attrgetter("dtype", "layout", "is_nested")
_shape = attrgetter("shape")


def flatten(x: Tensor, state: Any) -> tuple[list[Tensor], list[int]]:
    """x and the tensors of a state, and how they nest. Nothing if any is not a plain tensor."""
    tensors, nesting = [x], []
    pending = [state]
    for part in pending:
        kind = type(part)
        if kind is Tensor:
            tensors.append(part)
            notes = part.__dict__
            nesting.append(-2 if PADDING in notes else -1)
            if notes.get(PADDING) is not None:
                tensors.append(notes[PADDING])
                nesting.append(-3)
        elif kind is list or kind is tuple:
            nesting.append(len(part))
            pending += part
        else:
            return [], []
    return (tensors, nesting) if ordinary(*tensors) else ([], [])


@dataclass
class Growth:
    """A cache among the inputs, which each step extends by one position."""

    input: int
    kept: int | None
    other_sizes: tuple[int, ...]
    #: Its address, its length and then its strides, from this index of a run's values on.
    values: int = 0


def other_sizes(cache: Tensor) -> tuple[int, ...]:
    shape, axis = cache.shape, time_axis(cache)
    return (*shape[:axis], *shape[axis + 1 :])


@dataclass
class Recording:
    """A run's values are SCRATCH, the address of each input and fresh output, then the growths'.

    A result is named by its place among the inputs, the fresh outputs and the grown caches.
    """

    guard: Guard
    program: native.Program
    constants: list[Tensor]  # The program points into them.
    fresh: list[Tensor]  # Each run allocates their like.
    growths: list[Growth]
    equally_long: set[tuple[int, int]]  # Pairs of inputs.
    result: Any  # Nested lists of places.
    _fixed: Callable[[list[Tensor]], Any] = field(init=False)
    _facts: Any = field(init=False)

    def expect(self, inputs: list[Tensor]) -> None:
        """Notes what later inputs must share with these."""
        growing = {growth.input for growth in self.growths}
        self._fixed = itemgetter(0, *(i for i in range(len(inputs)) if i not in growing))
        self._facts = list(self._describe(inputs))

    def _describe(self, inputs: list[Tensor]) -> Iterator[Any]:
        yield list(map(_kind, inputs))  # First, since sparse and nested tensors lack the rest.
        fixed = self._fixed(inputs)
        yield list(map(_shape, fixed))
        yield list(map(Tensor.stride, fixed))
        yield list(map(bool, map(Tensor.data_ptr, fixed)))

    def fits(self, inputs: list[Tensor]) -> bool:
        for found, expected in zip(self._describe(inputs), self._facts, strict=True):
            if found != expected:
                return False
        lengths = {}
        for growth in self.growths:
            (*shape,) = inputs[growth.input].shape
            lengths[growth.input] = length = shape.pop(len(shape) // 2) if shape else 0
            if tuple(shape) != growth.other_sizes or not 0 < length < native.LONGEST:
                return False
        return (
            all(lengths[a] == lengths[b] for a, b in self.equally_long)
            and self.program.is_current()
        )

    def replay(self, inputs: list[Tensor]) -> tuple[Tensor, Any]:
        tensors = inputs + list(map(torch.empty_like, self.fresh))
        values = [native.SCRATCH, *map(Tensor.data_ptr, tensors)]
        for growth in self.growths:
            cache = lengthen(inputs[growth.input], 1, growth.kept)
            strides = cache.stride()
            values += cache.data_ptr(), cache.shape[len(strides) // 2], *strides
            tensors.append(cache)
        self.program.replay(values)
        y, state = _assembled(self.result, tensors)
        return y, state


def _assembled(places: list[Any], tensors: list[Tensor]) -> list[Any]:
    return [tensors[x] if type(x) is int else _assembled(x, tensors) for x in places]
