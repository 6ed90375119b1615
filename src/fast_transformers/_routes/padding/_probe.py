"""Finding out whether padding matters to a call, by making it twice with different padding."""

from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._rows import Axes, Rows, Tokens
from ._tape import mapped


class Pair(NamedTuple):
    """A tensor as it is with zeros for padding, and as it is with noise."""

    tokens: Tokens
    zeros: Tensor
    noise: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.zeros.shape

    def differences(self) -> Tensor:
        return ~torch.isclose(self.zeros, self.noise, 0, 0, equal_nan=True)

    def padded_axes(self, differences: Tensor, everywhere: bool) -> Axes | None:
        """The axes along which only padded positions differ: some, or with `everywhere` all."""
        tokens, dims = self.tokens, range(differences.dim())
        for axes in (
            *(permutations(dims, 2) if len(tokens.real) > 1 else ()),
            *permutations(dims, 1),
        ):
            if tuple(differences.shape[axis] for axis in axes) == tokens.sizes(axes):
                marks = differences.view(torch.uint8).movedim(axes, tuple(range(len(axes))))
                marks = marks.reshape(tokens.real.numel(), -1).amax(1)
                if not marks[tokens.places].any() and (
                    not everywhere or marks[tokens.padding].all()
                ):
                    return axes
        return None

    def settled(self, everywhere: bool = True) -> "Tensor | Rows | Pair":
        """The simplest form that says the same."""
        if self.zeros is self.noise or torch.equal(self.zeros, self.noise):
            return self.zeros
        differences = self.differences()
        if not differences.any():
            return self.zeros
        axes = self.padded_axes(differences, everywhere) if self.zeros.is_floating_point() else None
        return self if axes is None else Rows(self.tokens, axes, self.tokens.take(self.zeros, axes))


class PaddingMatters(Exception):
    """Only the true values of the padding can decide a call."""


def twice(function: Any, args: Any, kwargs: Any, tokens: Tokens) -> Any:
    """The result, with a Pair for each of its tensors."""
    results, random_state = [], torch.get_rng_state()
    for noise in False, True:

        def version(x: Rows | Pair, noise: bool = noise) -> Tensor:
            return x.filled(noise) if isinstance(x, Rows) else x.noise if noise else x.zeros

        torch.set_rng_state(random_state)
        given, named = mapped((Rows, Pair), version, (args, kwargs))
        with torch.set_grad_enabled(torch.is_grad_enabled() and not noise):
            results.append(function(*given, **named))
    return _paired(tokens, *results)


def _paired(tokens: Tokens, first: Any, second: Any) -> Any:
    if isinstance(first, Tensor) and first.shape == second.shape and first.layout is torch.strided:
        return Pair(tokens, first, second)
    if isinstance(first, (tuple, list)) and len(first) == len(second):
        return type(first)([_paired(tokens, *both) for both in zip(first, second, strict=True)])
    if isinstance(first, (bool, int, float, type(None))) and first == second:
        return first
    raise PaddingMatters
