"""Where torch's backward pass reads a copy, a caller may change the original. So must ours."""

from typing import TypeVar

from torch import Tensor

from .torch_internals.tensors import is_strided

_Optional = TypeVar("_Optional", bound=Tensor | None)


def own_copy(x: _Optional) -> _Optional:
    """A copy of a plain CPU tensor, in which what `expand` has repeated is still stored once."""
    if x is None or not is_strided(x):
        return x
    if x.requires_grad or 0 not in x.stride():
        return x.clone()  # type: ignore[return-value]
    once = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    return once.clone().expand(x.shape)  # type: ignore[return-value]
