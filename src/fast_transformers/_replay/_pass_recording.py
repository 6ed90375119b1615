"""Kernel calls whose sizes are symbols, and how they are made for the sizes of one input."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._support import memory
from ..backends import native
from ._operations import Unrecordable
from ._scratch import aligned, share_slots
from ._sizes import Size, parts, same, value
from ._views import View


@dataclass(eq=False)
class Memory:
    """Scratch memory of so many `bytes`, the given tensor of this `index`, or a fixed `address`."""

    bytes: Any = None
    index: int | None = None
    address: int = 0


class Place(NamedTuple):
    """A tensor of a recording."""

    memory: Memory
    view: View
    dtype: torch.dtype


class Preparation(NamedTuple):
    """A call in Python before the kernels. With a shape, its result is one more given tensor."""

    function: Callable[..., Any]
    args: list[Any]  # A Memory stands for a given tensor.
    shape: Sequence[Any] | None
    dtype: torch.dtype

    def run(self, given: list[Tensor], sizes: dict[str, int]) -> None:
        args = (
            given[x.index or 0] if type(x) is Memory else value(x, sizes) if type(x) is Size else x
            for x in self.args
        )
        result = self.function(*args)
        if self.shape is not None:
            shape = tuple([value(size, sizes) for size in self.shape])
            if result.shape != shape or result.dtype is not self.dtype or not result.is_cpu:
                raise RuntimeError(f"{self.function.__name__} was to give {shape} of {self.dtype}.")
            given.append(result.contiguous())


class PassRecording:
    """A run's values are SCRATCH, each size in use, the address of each slot of scratch memory,
    those of the results, and those of the given tensors.
    """

    def __init__(
        self,
        calls: Sequence[tuple[str, dict[str, Any]]],
        preparations: Sequence[Preparation],
        results: Sequence[Place],
        constants: list[Tensor],
    ) -> None:
        outputs = [x.memory for x in results]
        if not all(map(_is_new, results)) or len(set(outputs)) < len(outputs):
            raise Unrecordable("A result is no new tensor.")
        self._preparations, self._constants = preparations, constants  # The calls point into those.
        #: The dtypes in which it multiplies matrices of floats.
        self.products = {fields["x"].dtype for kernel, fields in calls if kernel == "linear"}

        def scratch(fields: dict[str, Any]) -> Iterator[tuple[Memory, tuple[str, int]]]:
            for x in fields.values():
                if isinstance(x, Place) and x.memory.bytes and x.memory not in outputs:
                    symbols, factor = parts(x.memory.bytes)
                    yield x.memory, (symbols, aligned(factor))

        slots, slot_sizes = share_slots([dict(scratch(fields)) for _, fields in calls])
        words = [word for _, fields in calls for x in fields.values() for _, word in _words(x)]
        used = [parts(x) for x in words if isinstance(x, Size)]
        shapes = [list(map(parts, x.view.shape)) for x in results]
        sizes = list(dict.fromkeys(chain(used, *shapes, slot_sizes)))
        self._terms = list({symbols for symbols, _ in sizes})
        self._sizes = [(self._terms.index(symbols), factor) for symbols, factor in sizes]
        self._slots = list(map(sizes.index, slot_sizes))
        self._results = [
            (torch.empty(0, dtype=x.dtype, device="cpu"), list(map(sizes.index, shape)))
            for x, shape in zip(results, shapes, strict=True)
        ]
        first_slot = 1 + len(sizes)
        at_output = first_slot + len(slot_sizes)

        def address(x: Place) -> tuple[int, int | None]:
            start = x.view.offset * x.dtype.itemsize
            if not prod(x.view.shape):
                return 0, None
            if x.memory.index is not None:
                return start, at_output + len(outputs) + x.memory.index
            if x.memory.bytes is None:
                return x.memory.address + start, None
            if x.memory in outputs:
                return start, at_output + outputs.index(x.memory)
            return start, first_slot + slots[x.memory]

        def patches(name: str, x: Any) -> Iterator[native.Patch]:
            if isinstance(x, Place):
                yield name, native.ADDRESS, *address(x)
            for place, word in _words(x):
                if isinstance(word, Size):
                    yield name, place, 0, 1 + sizes.index(parts(word))
                else:
                    yield name, place, word, None

        self.program = native.Program(
            [
                (
                    kernel,
                    {name: _blank(x) for name, x in fields.items()},
                    [patch for name, x in fields.items() for patch in patches(name, x)],
                )
                for kernel, fields in calls
            ],
            0,
        )

    def replay(self, given: list[Tensor], symbols: dict[str, int]) -> Any:
        """The result or several, or None if its working memory would be too much to keep."""
        terms = [prod(map(symbols.__getitem__, term)) for term in self._terms]
        sizes = [terms[term] * factor for term, factor in self._sizes]
        slots = [sizes[i] for i in self._slots]
        if (needed := sum(slots)) >= memory.MOST_BYTES // 2:
            return None
        for preparation in self._preparations:
            preparation.run(given, symbols)
        results = [memory.empty(like, [sizes[i] for i in shape]) for like, shape in self._results]
        # Few sizes of it, so that the pool has one at hand. Only touched pages take memory.
        scratch = memory.empty(results[0], (1 << needed.bit_length(),), torch.uint8)
        addresses = list(accumulate(slots, initial=scratch.data_ptr()))
        addresses[-1:] = map(Tensor.data_ptr, results + given)
        self.program.replay([native.SCRATCH, *sizes, *addresses])
        return results[0] if len(results) == 1 else tuple(results)


def _is_new(x: Place) -> bool:
    """Whether it is all of some memory that the calls fill."""
    is_whole = x.view.is_contiguous() and not x.view.offset and x.memory.bytes is not None
    return is_whole and same(x.memory.bytes, prod(x.view.shape) * x.dtype.itemsize)


def _words(field: Any) -> list[tuple[int, Any]]:
    """The sizes and strides in a field, each with its place there."""
    if isinstance(field, Place):
        view = field.view
        return [*enumerate(view.shape, native.SIZES), *enumerate(view.strides, native.STRIDES)]
    return [(0, field)] if isinstance(field, Size) else []


def _blank(field: Any) -> Any:
    """What is packed in the place of a field that patches fill in."""
    if isinstance(field, Place):
        return torch.empty((0,) * len(field.view.shape), dtype=field.dtype, device="cpu")
    return 0 if isinstance(field, Size) else field
