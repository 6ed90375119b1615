"""Some work as kernel calls, and what must be true and be allocated to make them again."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._support.torch_internals.tensors import is_strided, layout_check, ordinary
from ..backends import native
from .cache import lengthen, time_axis


@dataclass
class Growth:
    """A cache among the inputs, which each step extends by one position."""

    input: int
    kept: int | None
    dtype: torch.dtype
    other_sizes: tuple[int, ...]
    #: Its address, its length and then its strides, from this index of a run's values on.
    values: int = 0
    longest: int = native.LONGEST  # Once it has grown.
    #: (an earlier growth's input, n), if it grows only once for every n positions of that.
    follows: tuple[int, int] | None = None


def other_sizes(cache: Tensor) -> tuple[int, ...]:
    shape, axis = cache.shape, time_axis(cache)
    return (*shape[:axis], *shape[axis + 1 :])


@dataclass
class Recording:
    """A run's values are SCRATCH, the address of each input and fresh output, then the growths'.

    A result is named by its place among the inputs, the fresh outputs and the grown caches.
    """

    program: native.Program
    held: list[Tensor]  # The weights and constants into which the program points.
    fresh: list[Tensor]  # Each run allocates their like.
    growths: list[Growth]
    equally_long: set[tuple[int, int]]  # Pairs of inputs.
    result: Any  # Places, nested as the result is.

    def expect(self, inputs: list[Tensor]) -> None:
        """Notes what later inputs must share with these."""
        growing = {growth.input for growth in self.growths}
        self._fixed = [i for i in range(len(inputs)) if i not in growing]
        self._are_alike = layout_check([inputs[i] for i in self._fixed])

    def fits(self, inputs: list[Tensor]) -> bool:
        fixed = [inputs[i] for i in self._fixed] if self.growths else inputs
        if not (self._are_alike(*fixed) and all(map(Tensor.data_ptr, fixed))):
            return False
        caches, lengths = [inputs[growth.input] for growth in self.growths], {}
        if caches and not (all(map(is_strided, caches)) and ordinary(*caches)):
            return False
        for growth, cache in zip(self.growths, caches, strict=True):
            if cache.dtype is not growth.dtype:
                return False
            (*shape,) = cache.shape
            lengths[growth.input] = length = shape.pop(len(shape) // 2) if shape else 0
            if tuple(shape) != growth.other_sizes or not 0 < length < growth.longest:
                return False
            follows = growth.follows  # Most steps take such a cache as it is, with no copy.
            if follows and (length != lengths[follows[0]] // follows[1] or cache.stride(3) != 1):
                return False
        for a, b in self.equally_long:
            if lengths[a] != lengths[b]:
                return False
        return self.program.is_current()

    def replay(self, inputs: list[Tensor]) -> Any:
        tensors = inputs + list(map(torch.empty_like, self.fresh))
        values = [native.SCRATCH, *map(Tensor.data_ptr, tensors)]
        for growth in self.growths:
            cache, follows = inputs[growth.input], growth.follows
            if not follows or (inputs[follows[0]].shape[2] + 1) % follows[1] == 0:
                cache = lengthen(cache, 1, growth.kept)
            strides = cache.stride()
            values += cache.data_ptr(), cache.shape[len(strides) // 2], *strides
            tensors.append(cache)
        self.program.replay(values)
        return _assembled(self.result, tensors)


def _assembled(places: Any, tensors: list[Tensor]) -> Any:
    if type(places) is int:
        return tensors[places]
    return type(places)([tensors[x] if type(x) is int else _assembled(x, tensors) for x in places])
