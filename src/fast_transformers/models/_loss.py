"""Cross entropy through a head, a few rows at a time, so that all the logits never exist."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.utils.checkpoint import checkpoint

from .._layers.dense import project
from .._layers.quantized import QuantizedLinear
from .._support.plain import is_plain
from .._support.torch_internals.modes import is_watched
from .._support.torch_internals.tensors import ordinary, recorded
from .._support.values import require
from ..functional.checks import accumulation_dtype
from ..functional.dense import linear
from ._tokens import token_ids

NO_TARGET = -100
_LOGITS_AT_ONCE = 1 << 24
_OUTPUTS_AT_ONCE = 4096  # Of the weight's gradient.


def checked_targets(
    targets: Tensor | None,
    tokens: Tensor,
    real: Tensor | None,
    cu_seqlens: Tensor | None,
    vocab_size: int,
) -> Tensor:
    """Int64 (N, L), with NO_TARGET for padding."""
    targets = _next_tokens(tokens, real, cu_seqlens) if targets is None else targets
    if (targets := token_ids(targets, "targets", 2)).shape != tokens.shape:
        raise ValueError(f"targets is {tuple(targets.shape)}, but tokens is {tuple(tokens.shape)}.")
    targets = targets if real is None else targets.where(real, NO_TARGET)
    token_ids(targets.where(targets != NO_TARGET, 0), "targets", 2, vocab_size)
    problem = "No position has a target: a text needs two real tokens, or targets other than −100."
    require((targets != NO_TARGET).any(), problem, ValueError)
    return targets


def _next_tokens(tokens: Tensor, real: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    """(N, L): the next real token of the same document, or NO_TARGET."""
    length = tokens.shape[1]
    places = torch.arange(length, device=tokens.device).expand(tokens.shape)
    later = pad(places if real is None else places.where(real, length), (0, 1), value=length)
    following = later[:, 1:].flip(1).cummin(1).values.flip(1)
    ends: Any = length
    if cu_seqlens is not None:
        ends = cu_seqlens[torch.bucketize(places.contiguous(), cu_seqlens, right=True)]
    return pad(tokens, (0, 1)).gather(1, following).where(following < ends, NO_TARGET)


def total_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(logits.to(accumulation_dtype(logits.dtype)), targets, reduction="sum")


def treats_rows_alone(head: Any) -> bool:
    """Whether the head is known not to care which tokens it is given together."""
    return is_plain(head, nn.Linear) or is_plain(head, QuantizedLinear)


def head_loss(head: Any, x: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
    """The sum of the cross entropies of head(x), for x (T, width) and targets (T,)."""
    rows = max(_LOGITS_AT_ONCE // vocab_size, 1)
    is_linear = bool(is_plain(head, nn.Linear)) and not is_watched()
    is_bare = is_linear and head.bias is None
    if is_bare and ordinary(x, head.weight) and not torch.is_autocast_enabled(x.device.type):
        if recorded(x, head.weight):
            return _Fused.apply(x, head.weight, targets, rows)  # type: ignore[no-any-return, no-untyped-call]
        return _loss_and_gradients(x, head.weight, targets, rows, (False, False))[0]

    logits_of: Callable[[Tensor], Tensor] = partial(project, head)
    if is_linear and len(x) > rows and recorded(head.weight, head.bias):
        logits_of = _with_wide_gradients(head)

    def part(x: Tensor, targets: Tensor) -> Tensor:
        return total_loss(logits_of(x[None])[0], targets)

    pieces = zip(x.split(rows), targets.split(rows), strict=True)
    return torch.stack([checkpoint(part, *piece, use_reentrant=False) for piece in pieces]).sum()


def _with_wide_gradients(head: nn.Linear) -> Callable[[Tensor], Tensor]:
    """The head, such that the gradients of many calls are not added up in half precision."""
    dtype, device = head.weight.dtype, head.weight.device.type
    weights = [x.to(accumulation_dtype(dtype)) for x in (head.weight, head.bias) if x is not None]
    if torch.is_autocast_enabled(device) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(device)  # Its own cast would be shared by all the calls.
    return lambda x: linear(x, *(weight.to(dtype) for weight in weights))  # type: ignore[arg-type]


class _Fused(torch.autograd.Function):
    """Finds the gradients while it has the logits, which spares computing those again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(x, weight, targets)
        ctx.rows = rows
        loss, ctx.found = _loss_and_gradients(x, weight, targets, rows, ctx.needs_input_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (*inputs, targets), needed = ctx.saved_tensors, ctx.needs_input_grad
        found, ctx.found = ctx.found, None  # They are given away, so a second pass has none.
        if torch.is_grad_enabled():
            x, weight = (t.view_as(t) for t in inputs)  # x may depend on a tied weight.
            loss = total_loss(linear(x, weight), targets)
            found = [
                torch.autograd.grad(loss, t, gradient, create_graph=True)[0] if need else None
                for t, need in zip((x, weight), needed, strict=False)
            ]
            return *found, None, None
        found = found or _loss_and_gradients(inputs[0], inputs[1], targets, ctx.rows, needed)[1]
        pairs = zip(found, inputs, strict=True)
        return *(g if g is None else g.mul_(gradient).to(t.dtype) for g, t in pairs), None, None


def _loss_and_gradients(
    x: Tensor, weight: Tensor, targets: Tensor, rows: int, needed: tuple[bool, ...]
) -> tuple[Tensor, list[Tensor | None]]:
    wide = accumulation_dtype(x.dtype)
    # The weight's gradient is a sum over rows, not yet a mean, and beyond the range of float16.
    ranged = wide if x.dtype is torch.float16 else x.dtype
    d_x, d_weight = (
        torch.zeros_like(t, dtype=wide) if need else None
        for t, need in zip((x, weight), needed, strict=False)
    )

    def part(span: slice) -> Tensor:
        # One buffer holds the logits, then the probabilities, and then the logits' gradient.
        table, chosen = linear(x[span], weight).to(wide), targets[span, None]
        scores = table.sub_(table.amax(1, keepdim=True)).gather(1, chosen)
        totals = table.exp_().sum(1, keepdim=True)
        if any(needed):
            table = table.div_(totals).scatter_add_(1, chosen, -torch.ones_like(totals)).to(ranged)
        if d_x is not None:
            d_x[span] = linear(table.to(x.dtype), weight.t())
        if d_weight is not None:
            slabs = d_weight.split(_OUTPUTS_AT_ONCE), table.t().split(_OUTPUTS_AT_ONCE)
            columns = x[span].to(ranged).t()
            for total, slab in zip(*slabs, strict=True):
                total += linear(slab, columns)
        return (totals.log() - scores).sum()

    losses = [part(slice(start, start + rows)) for start in range(0, len(x), rows)]
    return torch.stack(losses).sum(), [d_x, d_weight]
