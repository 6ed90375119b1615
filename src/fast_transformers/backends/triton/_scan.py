"""The scan operator. Its backward pass walks forward again, so that no state is kept for it."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..calls import Scan
from ._products import rejections, row_dots
from ._rows import ABSENT, Rows, rows
from ._scan_kernels import Writes
from ._scan_plan import Plan
from ._scan_walk import walk, walk_forward
from ._step import step


def _lengthened(x: Tensor, length: int) -> Tensor:
    return x if x.shape[1] == length else pad(x, (0, 0) * (x.dim() - 2) + (0, length - x.shape[1]))


def _copied(x: Tensor) -> Tensor:
    """Autograd and compilers expect an operator's result to be a whole tensor, and no view."""
    return x.clone(memory_format=torch.contiguous_format)


def _shortened(x: Tensor, length: int) -> Tensor:
    return x if x.shape[1] == length else _copied(x[:, :length])


def _squared(call: Scan) -> Scan:
    """The call with as many keys as queries, by padding the fewer."""
    if call.q.shape[1] == call.k.shape[1]:
        return call
    length, real = max(call.q.shape[1], call.k.shape[1]), call.key_mask
    real = call.k.new_ones(call.k.shape[:2], dtype=torch.bool) if real is None else real
    q, k, v, real = (_lengthened(x, length) for x in (call.q, call.k, call.v, real))
    return call._replace(q=q, k=k, v=v, key_mask=real)


def forward(call: Scan) -> Sequence[Tensor]:
    length = call.q.shape[1]
    if length == call.k.shape[1] == 1 and call.cu_seqlens is None:
        return step(call)
    plan = Plan(_squared(call))
    output, memory, key_sum, denominators = plan.call.empty_results()
    states, values, end = walk_forward(plan)
    totals = rows(denominators) if call.normalize else None
    plan.read(values, states, rows(output), denominators=totals, scale=call.scale)
    if call.return_state:
        memory.copy_(end[..., : plan.value_width])
        key_sum[...] = end[..., plan.value_width] if plan.has_key_sum else 0
    return _shortened(output, length), memory, key_sum, _shortened(denominators, length)


def _through_normaliser(
    call: Scan, output: Tensor, denominators: Tensor, gradient: Tensor | None
) -> tuple[Rows, Rows | None]:
    """The gradients of φ(q)ᵀS and of φ(q)·z, from that of the output."""
    dy = torch.zeros_like(output) if gradient is None else _lengthened(gradient, call.q.shape[1])
    if not call.normalize:
        gain = (
            None if call.scale == 1 else dy.new_full(dy.shape[:3], call.scale, dtype=torch.float32)
        )
        return rows(dy, gain=gain), None
    empty = (denominators == 0) | (dy == 0).all(3)
    d_numerator = rows(dy, gain=call.scale / torch.where(empty, 1, denominators))
    return d_numerator, rows(torch.where(empty, 0, -row_dots(d_numerator, rows(output))))


def _through_unit_length(gradient: Tensor, x: Rows) -> Tensor:
    """If x was scaled to unit length, scales its gradient too and removes the part along x."""
    return gradient if x.gain is ABSENT else rejections(rows(gradient, gain=x.gain), x)


def backward(
    call: Scan,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    if gradients[0] is not None:  # A query without a gradient is padding, whatever it holds.
        idle = (gradients[0] == 0).all(3, keepdim=True)
        call = call._replace(q=torch.where(idle, 0, call.q))
    # The normaliser's gradients hold differences v − y. If the values share an offset, products
    # and an output in half precision leave nothing of those.
    widened = call.normalize and call.q.dtype != torch.float32
    plan = Plan(_squared(call), "tf32x3" if widened else None)
    real, v = plan.call.key_mask, plan.call.v
    states, values, _ = walk_forward(plan)
    output, denominators = (_lengthened(x, v.shape[1]) for x in results[::3])
    if widened:
        output, denominators = (
            x.new_empty(x.shape, dtype=torch.float32) for x in (output, denominators)
        )
        plan.read(values, states, rows(output), denominators=rows(denominators), scale=call.scale)
    dy, d_total = _through_normaliser(plan.call, output, denominators, gradients[0])
    d_end = plan.joined(*(gradients[1:] if call.return_state else (None, None)))
    extra = ABSENT if d_total is None else d_total
    writes = Writes(plan.inward_q, dy, extra)
    reading, recall = plan.reading(dy, extra, values, plan.weights), None

    dv, d_beta = v.new_empty(v.shape), None
    if plan.beta is None:
        d_states, _, d_start = walk(plan, d_end, writes, None, reverse=True)
        plan.read(dy, d_states, rows(dv, real=real), reverse=True)
    else:
        # Going back, the residuals are minus the gradients of what the tokens wrote.
        targets = rows(plan.scratch(*v.shape))
        plan.read(dy, None, targets, scale=-1.0, reverse=True)
        corrections = plan.corrections(targets, reverse=True)
        d_states, d_recall, d_start = walk(plan, d_end, writes, corrections, reverse=True)
        d_beta = -row_dots(rows(d_recall.data, real=real), rows(values.data))
        torch.mul(d_recall.data, -plan.beta[..., None], out=dv)
        recall = plan.reading(d_recall, ABSENT, values, plan.key_weights, lag=1)

    dq, dk, d_decay = plan.gradients(reading, recall, values, states, d_states)
    found = (
        _shortened(_through_unit_length(dq, plan.q), call.q.shape[1]),
        _shortened(_through_unit_length(dk, plan.k), call.k.shape[1]),
        _shortened(dv, call.k.shape[1]),
        d_decay,
        d_beta,
        _copied(d_start[..., : plan.value_width]),
        _copied(d_start[..., plan.value_width]) if plan.has_key_sum else None,
    )
    pairs = compress(zip(found, call[:7], strict=True), needed)
    return [d.to(x.dtype) for d, x in pairs if d is not None and x is not None]
