"""The two forms of a tensor whose padding has not been computed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._support import memory
from ..._support.torch_internals.tensors import recorded
from ...functional.padding import spanned

#: Where a tensor has its tokens: the axes of the batch and the length, or one for both.
Axes = tuple[int, ...]
#: The marks of a Partial. A ZERO is one whose gradient has no effect either, as in a mask.
ZERO, KNOWN, UNKNOWN = -1, 0, 1
_Fact = TypeVar("_Fact")
_SEQUENCES = frozenset([tuple, list, *torch.return_types.all_return_types])


class Tokens:
    """Which positions of a batch (N, L) are real."""

    def __init__(self, real: Tensor) -> None:
        self.real = real
        self.places = real.flatten().nonzero()[:, 0]
        self.padding = (~real).flatten().nonzero()[:, 0]
        self.cu_seqlens = pad(real.sum(1).cumsum(0), (1, 0))
        self.scores = 0  # How many of these tokens' attention scores have been formed in full.
        self._facts: dict[Any, Any] = {}

    def once(self, find: Callable[..., _Fact], *things: Any) -> _Fact:
        """find(*things), for a mask that every layer is given. The tape's copies never change."""
        key = find, *(id(x) if isinstance(x, Tensor) else x for x in things)
        if key not in self._facts:
            self._facts[key] = find(*things), things
        return self._facts[key][0]  # type: ignore[no-any-return]

    @cached_property
    def has_holes(self) -> bool:
        return not torch.equal(spanned(self.real), self.real)

    def sizes(self, axes: Axes) -> tuple[int, ...]:
        return tuple(self.real.shape) if len(axes) == 2 else (self.real.numel(),)

    def are_along(self, axes: Axes, shape: Any) -> bool:
        return max(axes) < len(shape) and tuple(shape[axis] for axis in axes) == self.sizes(axes)

    def usual_axes(self, batch_first: bool = True) -> Axes:
        axes = (0, 1) if batch_first else (1, 0)
        return axes[1:] if len(self.real) == 1 else axes

    def laid(self, values: Tensor, axes: Axes, rank: int) -> Tensor:
        """A value for each position, shaped to broadcast along all other axes."""
        values = values.reshape(*self.sizes(axes), *[1] * (rank - len(axes)))
        return values.movedim(tuple(range(len(axes))), axes)

    def numbers(self, axes: Axes, rank: int) -> Tensor:
        count = self.real.numel()
        return self.laid(torch.arange(count, dtype=torch.int32, device="cpu"), axes, rank)

    def take(self, x: Tensor, axes: Axes, places: Tensor | None = None) -> Tensor:
        """(T, ...): the real rows of x, or those at other `places`. Its axes may broadcast."""
        places = self.places if places is None else places
        x = x.movedim(axes, tuple(range(len(axes))))
        x = x.expand(*self.sizes(axes), *x.shape[len(axes) :])
        if len(axes) == 1 or x.stride(0) == x.shape[1] * x.stride(1):
            return x.flatten(0, len(axes) - 1).index_select(0, places)
        return x[places // x.shape[1], places % x.shape[1]]


def among(others: Any, own: Any, axes: Axes) -> tuple[int, ...]:
    """A number for each axis: `own` for those of the tokens, and `others` for the rest."""
    found = list(others)
    for axis, value in sorted(zip(axes, own, strict=True)):
        found.insert(axis, value)
    return tuple(found)


def unexpanded(x: Tensor) -> Tensor:
    """x with one entry along each axis that only repeats it."""
    if 0 not in x.stride():
        return x
    return x[tuple(slice(None) if step else slice(1) for step in x.stride())]


@dataclass(slots=True, eq=False)
class Rows:
    """A tensor of which only the real tokens are known."""

    tokens: Tokens
    axes: Axes
    data: Tensor  # (T, ...): the other axes follow in their order.

    @property
    def shape(self) -> tuple[int, ...]:
        return among(self.data.shape[1:], self.tokens.sizes(self.axes), self.axes)

    @property
    def rank(self) -> int:
        return self.data.dim() - 1 + len(self.axes)

    def holding(self, data: Tensor) -> "Rows":
        return Rows(self.tokens, self.axes, data)

    def filled(self) -> Tensor:
        """The whole tensor, with zeros for padding."""
        tokens, data, rest = self.tokens, self.data, self.data.shape[1:]
        shape = tokens.real.numel(), *rest
        if recorded(data):
            whole = data.new_zeros(shape)
        else:
            whole = memory.empty(data, shape).index_fill_(0, tokens.padding, 0)
        whole = whole.index_copy_(0, tokens.places, data).view(*tokens.sizes(self.axes), *rest)
        return whole.movedim(tuple(range(len(self.axes))), self.axes)

    def unknown(self) -> Tensor:
        return self.tokens.laid(~self.tokens.real, self.axes, self.rank)

    def as_partial(self) -> "Partial":
        numbers = self.tokens.numbers(self.axes, self.rank)
        return Partial(self.tokens, self.filled(), self.unknown().to(torch.int8), numbers)


@dataclass(slots=True, eq=False)
class Partial:
    """A whole tensor, of which the entries that padding has reached are wrong.

    `marks` and `numbers` have the rank of `data`, and broadcast to it.
    """

    tokens: Tokens
    data: Tensor
    marks: Tensor  # int8
    numbers: Tensor | None  # The position in the batch that each entry belongs to, if it has one.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def is_known(self) -> bool:
        return not self.marks.numel() or int(self.marks.max()) < UNKNOWN

    def unknown(self) -> Tensor:
        return self.marks == UNKNOWN

    def token_axes(self) -> Axes | None:
        """Where its tokens are, if all are still there, in order, and the real ones are known."""
        tokens, numbers, rank = self.tokens, self.numbers, self.data.dim()
        if numbers is None:
            return None
        varying = [axis for axis in range(rank) if numbers.shape[axis] > 1]
        for axes in *permutations(varying, 2), *permutations(varying, 1):
            if tokens.are_along(axes, self.shape) and (numbers == tokens.numbers(axes, rank)).all():
                return (
                    None if (self.unknown() & tokens.laid(tokens.real, axes, rank)).any() else axes
                )
        return None

    def as_rows(self) -> Rows | None:
        axes = self.token_axes()
        return None if axes is None else Rows(self.tokens, axes, self.tokens.take(self.data, axes))


#: A plain tensor is all known.
Form = Rows | Partial | Tensor


def data_of(form: Form) -> Tensor:
    return form if isinstance(form, Tensor) else form.data


def mapped(kinds: Any, function: Callable[[Any], Any], value: Any) -> Any:
    """Nested arguments or results, with `function` applied to each of these kinds."""
    if isinstance(value, kinds):
        return function(value)
    if (kind := type(value)) is dict:
        return {name: mapped(kinds, function, x) for name, x in value.items()} if value else value
    if kind in _SEQUENCES:
        return kind([x if type(x) is int else mapped(kinds, function, x) for x in value])
    return value


def leaves(kinds: Any, value: Any) -> list[Any]:
    """All of these kinds in nested arguments or results, in the order of `mapped`."""
    found, waiting = [], [value]
    while waiting:
        if (kind := type(x := waiting.pop())) in _SEQUENCES:
            waiting += x[::-1]
        elif kind is dict:
            waiting += reversed(x.values())
        elif kind is not int and isinstance(x, kinds):
            found.append(x)
    return found
