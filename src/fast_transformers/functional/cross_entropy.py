"""Cross entropy that makes two tensors of the logits' size, where torch's makes three."""

from typing import Any

import torch
from torch import Tensor

from .._support import memory
from .._support.torch_internals.backward import batched
from .._support.torch_internals.tensors import unobserved

_ENTRIES_AT_ONCE = 1 << 19  # They stay in the caches from one pass to the next.


def cross_entropies(logits: Tensor, targets: Tensor) -> Tensor:
    """(T,): −log softmax(logits)[target], for float32 (T, classes) and targets that all exist."""
    return _CrossEntropies.apply(logits, targets[:, None])[0]  # type: ignore[no-any-return, no-untyped-call]


class _CrossEntropies(torch.autograd.Function):
    """The probabilities are a result too, so that the backward pass can be differentiated."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        chances, losses = memory.empty(logits, logits.shape), []
        rows = max(_ENTRIES_AT_ONCE // logits.shape[1], 1)
        for x, out, chosen in zip(
            *(y.split(rows) for y in (logits, chances, targets)), strict=True
        ):
            scores = torch.sub(x, x.amax(1, keepdim=True), out=out).gather(1, chosen)
            totals = out.exp_().sum(1, keepdim=True)
            out.mul_(1 / totals)
            losses.append(totals.log() - scores)
        ctx.save_for_backward(chances, targets)
        ctx.set_materialize_grads(False)
        return torch.cat(losses)[:, 0].clone(), chances

    @staticmethod
    def backward(ctx: Any, of_losses: Tensor | None, of_chances: Tensor | None) -> Any:
        chances, targets = ctx.saved_tensors
        weights = chances.new_zeros(targets.shape) if of_losses is None else of_losses[:, None]
        if of_chances is None and unobserved(chances, weights) and not batched(weights):
            found = torch.mul(chances, weights, out=memory.empty(chances, chances.shape))
            return found.scatter_add_(1, targets, -weights), None
        found = (chances * weights).scatter_add(1, targets, -weights)
        if of_chances is not None:
            found = found + chances * (of_chances - (chances * of_chances).sum(1, keepdim=True))
        return found, None
