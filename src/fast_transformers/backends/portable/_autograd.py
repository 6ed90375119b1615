"""Gradients of the portable forms, by running them again under autograd."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..._support.autocast import without_autocast


def flagged(fields: Sequence[Any], needed: Sequence[bool]) -> list[Tensor]:
    """The inputs of a call whose gradients are needed."""
    return list(compress(fields, needed))


def pull_back(
    forward: Callable[[Any], Sequence[Tensor]],
    call: Any,
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    """The gradients of the needed inputs of `forward(call)`; differentiable if grad mode is on."""
    create_graph = torch.is_grad_enabled()
    # Inside an operator torch has switched autograd off. Leaving inference mode switches it on.
    with torch.inference_mode(False), torch.enable_grad(), without_autocast(call[0]):
        # An alias for each input keeps their gradients apart when q, k and v are one tensor.
        aliases = {
            name: x.view_as(x) if create_graph else x.detach().requires_grad_()
            for name, x in compress(zip(call._fields, call, strict=True), needed)
        }
        results = forward(call._replace(**aliases))
        pairs = [
            (result, gradient)
            for result, gradient in zip(results, gradients, strict=False)
            if gradient is not None and result.requires_grad
        ]
        inputs = list(aliases.values())
        if not pairs:
            return [x.new_zeros(x.shape) for x in inputs]
        outputs, cotangents = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            outputs, inputs, cotangents, create_graph=create_graph, materialize_grads=True
        )
    # A copy, since autograd may hand back a cotangent itself, and an operator may not.
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in found]


def differentiate(
    forward: Callable[[Any], Sequence[Tensor]],
    call: Any,
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    """`pull_back`, where in an attention a query without a gradient is padding."""
    if gradients[0] is None or not hasattr(call, "q"):
        return pull_back(forward, call, gradients, needed)
    idle = (gradients[0] == 0).all(3, keepdim=True)
    if getattr(call, "return_lse", False) and gradients[1] is not None:
        idle = idle & (gradients[1] == 0)[..., None]
    twice = torch.is_grad_enabled()

    def without_idle_queries(call: Any) -> Sequence[Tensor]:
        # A second derivative may still need their values. Autograd cannot save `idle` itself
        # if that was made under inference mode.
        dropped = idle & ~call.q.isfinite() if twice else idle.clone()
        return forward(call._replace(q=torch.where(dropped, 0, call.q)))

    return pull_back(without_idle_queries, call, gradients, needed)
