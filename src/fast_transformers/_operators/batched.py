"""Backward passes over a batch of gradients, as in `is_grads_batched` and vectorised Jacobians.

Such a batch has no memory that a kernel could read. But torch maps any operator from one tensor to
another by looping, so a backward pass is dressed up as one.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from .._support.torch_internals.backward import batched

_Backward = Callable[..., tuple[Tensor | None, ...]]
_running: dict[int, Callable[[Tensor], Tensor]] = {}

_library = torch.library.Library("fast_transformers_autograd", "DEF")
_library.define("one_gradient(Tensor flat, int key) -> Tensor")
_library.impl("one_gradient", lambda flat, key: _running[key](flat), "CompositeExplicitAutograd")


def one_gradient_at_a_time(backward: _Backward) -> _Backward:
    """Lets `backward(ctx, *gradients)` take a batch of each gradient."""

    @wraps(backward)
    def looped(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or not batched(*gradients):
            return backward(ctx, *gradients)
        found: list[Tensor | None] = []

        def one(flat: Tensor) -> Tensor:
            found[:] = backward(ctx, *_split(flat, gradients))
            return _joined(found)

        _running[id(one)] = one
        try:
            flat = torch.ops.fast_transformers_autograd.one_gradient(_joined(gradients), id(one))
        finally:
            del _running[id(one)]
        return _split(flat, found)

    return looped


def _joined(tensors: Sequence[Tensor | None]) -> Tensor:
    return torch.cat([x.reshape(x.numel()) for x in tensors if x is not None])


def _split(flat: Tensor, like: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    pieces = iter(flat.split_with_sizes([x.numel() for x in like if x is not None]))
    return tuple(x if x is None else next(pieces).reshape(x.shape).to(x.dtype) for x in like)
