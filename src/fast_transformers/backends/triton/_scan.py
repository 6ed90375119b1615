"""The scan operator. Its backward pass walks forward again, so that no state is kept for it."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..calls import Scan
from . import _scan_gradients
from ._launch import tiles
from ._products import row_dots
from ._rows import ABSENT, Rows, rows
from ._scan_kernels import Writes
from ._scan_plan import Plan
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
    states, values, end = plan.walk_forward(plan.corrections())
    totals = rows(denominators) if call.normalize else None
    plan.read(values, states, rows(output), denominators=totals, scale=call.scale)
    if call.return_state:
        memory.copy_(end[..., : plan.value_width])
        key_sum[...] = end[..., plan.value_width] if plan.has_key_sum else 0
    return _shortened(output, length), memory, key_sum, _shortened(denominators, length)


def _through_normaliser(
    call: Scan, results: Sequence[Tensor], gradient: Tensor | None
) -> tuple[Rows, Rows | None]:
    """The gradients of φ(q)ᵀS and of φ(q)·z, from that of the output."""
    output, denominators = (_lengthened(x, call.q.shape[1]) for x in (results[0], results[3]))
    dy = torch.zeros_like(output) if gradient is None else _lengthened(gradient, call.q.shape[1])
    if not call.normalize:
        gain = (
            None if call.scale == 1 else dy.new_full(dy.shape[:3], call.scale, dtype=torch.float32)
        )
        return rows(dy, gain=gain), None
    empty = denominators == 0
    d_numerator = rows(dy, gain=call.scale / torch.where(empty, 1, denominators))
    return d_numerator, rows(torch.where(empty, 0, -row_dots(d_numerator, rows(output))))


def _feature_gradient(x: Rows) -> Rows:
    """Room for the gradient of q or k. If they are scaled to unit length, it is not final yet."""
    dtype = x.data.dtype if x.gain is ABSENT else torch.float32
    return rows(x.data.new_empty(x.data.shape, dtype=dtype))._replace(real=x.real, gain=x.gain)


def _through_unit_length(gradient: Rows, x: Rows) -> Tensor:
    """Removes the part along x, which a change of length cannot affect."""
    if x.gain is ABSENT:
        return gradient.data
    along = row_dots(rows(gradient.data), x) * x.gain
    data = x.data if x.real is ABSENT else torch.where(x.real.bool()[..., None, None], x.data, 0)
    return gradient.data.addcmul_(data, along[..., None], value=-1)


def backward(
    call: Scan,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    plan = Plan(_squared(call))
    real, v = plan.call.key_mask, plan.call.v
    corrections = plan.corrections()
    states, values, _ = plan.walk_forward(corrections)
    dy, d_total = _through_normaliser(plan.call, results, gradients[0])
    d_end = plan.joined(*(gradients[1:] if call.return_state else (None, None)))
    writes = Writes(plan.q, dy, ABSENT if d_total is None else d_total)

    dv, d_beta, d_recall = v.new_empty(v.shape), None, None
    if corrections is None or plan.beta is None:
        d_states, _, d_start = plan.walk(d_end, writes, None, reverse=True)
        plan.read(dy, d_states, rows(dv, real=real), reverse=True)
    else:
        # Going back, the residuals are minus the gradients of what the tokens wrote.
        targets = rows(plan.scratch(*v.shape))
        plan.read(dy, None, targets, scale=-1.0, reverse=True)
        corrections = corrections._replace(targets=targets)
        d_states, d_recall, d_start = plan.walk(d_end, writes, corrections, reverse=True)
        d_beta = -row_dots(rows(d_recall.data, real=real), rows(values.data))
        torch.mul(d_recall.data, -plan.beta[..., None], out=dv)

    channel_tiles = tiles(plan.width, plan.channel_tile)
    dq, dk, d_decay = _feature_gradient(plan.q), _feature_gradient(plan.k), None
    per_head = call.log_decay is not None and call.log_decay.shape[3] == 1
    if call.log_decay is not None:
        shape = *v.shape[:3], channel_tiles if per_head else plan.width
        d_decay = v.new_empty(shape, dtype=torch.float32 if per_head else call.log_decay.dtype)
    plan.launch(
        _scan_gradients.gradients,
        plan.count * plan.key_heads * channel_tiles,
        q=plan.q,
        k=plan.k,
        values=values,
        states=states,
        d_states=d_states,
        dy=dy,
        d_total=d_total,
        d_recall=d_recall,
        dq=dq,
        dk=dk,
        d_decay=None if d_decay is None else rows(d_decay, real=real),
        CAUSAL=call.causal,
        LEVELS=plan.levels,
        E=plan.channel_tile,
        D=plan.column_tile,
    )
    found = (
        _shortened(_through_unit_length(dq, plan.q), call.q.shape[1]),
        _shortened(_through_unit_length(dk, plan.k), call.k.shape[1]),
        _shortened(dv, call.k.shape[1]),
        d_decay.sum(3, keepdim=True) if d_decay is not None and per_head else d_decay,
        d_beta,
        _copied(d_start[..., : plan.value_width]),
        _copied(d_start[..., plan.value_width]) if plan.has_key_sum else None,
    )
    pairs = compress(zip(found, call[:7], strict=True), needed)
    return [d.to(x.dtype) for d, x in pairs if d is not None and x is not None]
