"""Copies for work that comes later, by when the caller may have changed the original."""

from typing import TypeVar

from torch import Tensor, nn

from .torch_internals.tensors import is_strided

_Optional = TypeVar("_Optional", bound=Tensor | None)
_Module = TypeVar("_Module", bound=nn.Module)


def own_copy(x: _Optional) -> _Optional:
    """A copy of a plain CPU tensor, in which what `expand` has repeated is still stored once.

    Where torch's backward pass reads a copy, so must ours.
    """
    if x is None or not is_strided(x):
        return x
    if x.requires_grad or 0 not in x.stride():
        return x.clone()  # type: ignore[return-value]
    once = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    return once.clone().expand(x.shape)  # type: ignore[return-value]


def as_it_is(module: _Module, replaced: dict[Tensor, Tensor] | None = None) -> _Module:
    """A module with the options, mode, children and very tensors that this one has now.

    `replaced` has, for each of its buffers, the tensor that the copy holds instead.
    """
    twin = object.__new__(type(module))
    buffers = {
        name: x if x is None or replaced is None else replaced[x]
        for name, x in module._buffers.items()
    }
    children = {
        name: x if x is None else as_it_is(x, replaced) for name, x in module._modules.items()
    }
    tables = {"_parameters": dict(module._parameters), "_buffers": buffers, "_modules": children}
    twin.__dict__.update({**module.__dict__, **tables})
    return twin
