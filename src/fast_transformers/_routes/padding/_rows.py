"""The real rows of a padded tensor."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._masks.pattern import Pattern
from ...functional.padding import spanned

#: Where a tensor has its tokens: the axes of the batch and the length, or one for both.
Axes = tuple[int, ...]


class Tokens:
    """Which positions of a batch (N, L) are real."""

    def __init__(self, real: Tensor) -> None:
        self.real = real
        self.places = real.flatten().nonzero()[:, 0]
        self.padding = (~real).flatten().nonzero()[:, 0]
        self.cu_seqlens = pad(real.sum(1).cumsum(0), (1, 0))
        #: The structure of each mask that attention was given, beside the mask, by its identity.
        self.patterns: dict[int, tuple[Tensor, Pattern | None]] = {}

    @cached_property
    def has_holes(self) -> bool:
        return not torch.equal(spanned(self.real), self.real)

    def sizes(self, axes: Axes) -> tuple[int, ...]:
        return tuple(self.real.shape) if len(axes) == 2 else (self.real.numel(),)

    def take(self, x: Tensor, axes: Axes, places: Tensor | None = None) -> Tensor:
        """(T, ...): the real rows of x, or those at other `places`. Its axes may broadcast."""
        places = self.places if places is None else places
        x = x.movedim(axes, tuple(range(len(axes))))
        x = x.expand(*self.sizes(axes), *x.shape[len(axes) :])
        if len(axes) == 1 or x.stride(0) == x.shape[1] * x.stride(1):
            return x.flatten(0, len(axes) - 1).index_select(0, places)
        return x[places // x.shape[1], places % x.shape[1]]


class Rows(NamedTuple):
    """A tensor of which only the real tokens are known."""

    tokens: Tokens
    axes: Axes
    data: Tensor  # (T, ...): the other axes follow in their order.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.among(self.data.shape[1:], self.tokens.sizes(self.axes))

    def among(self, others: tuple[int, ...], own: tuple[int, ...]) -> tuple[int, ...]:
        """A number for each axis: `own` for those of the tokens, and `others` for the rest."""
        found = list(others)
        for axis, value in sorted(zip(self.axes, own, strict=True)):
            found.insert(axis, value)
        return tuple(found)

    def filled(self, noise: bool = False) -> Tensor:
        """The whole tensor, with zeros or with noise for padding."""
        tokens, rest = self.tokens, self.data.shape[1:]
        whole = self.data.new_zeros(tokens.real.numel(), *rest)
        if noise:  # A product of two vectors is quick to draw, and differs everywhere.
            seeded, count = torch.Generator().manual_seed(0), len(tokens.padding)
            shapes = (count, *[1] * len(rest)), rest
            a, b = (torch.randn(shape, generator=seeded, device="cpu") for shape in shapes)
            whole[tokens.padding] = (4 * a * b + 1).to(whole.dtype)
        whole = whole.index_copy_(0, tokens.places, self.data).view(*tokens.sizes(self.axes), *rest)
        return whole.movedim(tuple(range(len(self.axes))), self.axes).contiguous()
