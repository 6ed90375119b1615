"""The one route by which attention and transformer layers call their Linears."""

from collections.abc import Callable

from torch import Tensor, nn


def project(
    linear: nn.Module, x: Tensor, activation: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """activation(linear(x)). `linear` may be any module that a user put in a Linear's place."""
    y: Tensor = linear(x)
    return y if activation is None else activation(y)
