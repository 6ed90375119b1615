"""The softmax operator: its launches."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..calls import Softmax
from . import _configs, _launch
from . import _softmax_gradients as kernels
from ._chunks import count_chunks, sequences_of
from ._launch import tile_for
from ._products import by_rows, precision_for
from ._rows import ABSENT, rows
from ._scores import Dropout, Scoring
from ._softmax_kernels import attend

_SOFTCAPS = 1e-30, 1e30  # Within these, float32 holds a cap and its inverse.
_WIDEST_JOINT = 64  # Up to this width, one launch sums the gradients of both keys and values.


def _run(kernel: Any, call: Softmax, over: str, **arguments: Any) -> None:
    """Launches a program for each head and chunk of the "QUERIES", or of the "KEYS"."""
    q, k, v = call[:3]
    width, value_width = tile_for(q.shape[3]), tile_for(v.shape[3])
    x, far = q if over == "QUERIES" else k, q.shape[1] + k.shape[1]

    def limit(reach: int | None, default: int) -> int:
        return default if reach is None else max(-far, min(reach, far))

    softcap = ABSENT if call.softcap is None else sorted((call.softcap, *_SOFTCAPS))[1]
    dropout = None
    if call.seed is not None:
        dropout = Dropout(call.seed, call.dropout_threshold, call.dropout_gain)
    name = "magnified" if call.magnifies else kernel.__name__
    _launch.launch(
        kernel,
        q.device,
        lambda tile: count_chunks(x, call.cu_seqlens, tile[over]) * x.shape[2],
        _configs.for_softmax(name, max(width, value_width), q.dtype != torch.float32),
        q=rows(q),
        k=rows(k, real=call.key_mask),
        v=rows(v, real=call.key_mask),
        of_queries=sequences_of(q, call.cu_seqlens),
        of_keys=sequences_of(k, call.cu_seqlens),
        scoring=Scoring(call.scale, softcap, ABSENT if call.alibi is None else call.alibi),
        dropout=dropout,
        first=limit(call.first, -far),
        last=limit(call.last, far),
        offset=call.offset,
        E=width,
        D=value_width,
        PRECISION=precision_for(q.dtype),
        **arguments,
    )


def forward(call: Softmax) -> Sequence[Tensor]:
    output, lse, peaks, totals, wide = results = call.empty_results()
    _run(
        attend,
        call,
        "QUERIES",
        sinks=call.sinks,
        output=rows(output),
        lse=rows(lse) if call.return_lse else None,
        peaks=rows(peaks.mT),
        totals=rows(totals.mT),
    )
    if call.keep_wide:  # Only the interpreter gets here, and the backward pass has no use for it.
        wide.copy_(output)
    return results


def backward(
    call: Softmax,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    output, _, peaks, totals, _ = results
    dy, d_lse = gradients
    dq, dk, dv = (x.new_empty(x.shape) for x in call[:3])
    shares, rough_means, means, d_sinks = (rows(torch.empty_like(peaks).mT) for _ in range(4))
    shared: dict[str, Any] = {
        "dy": rows(torch.zeros_like(output) if dy is None else dy),
        "d_lse": rows(d_lse) if d_lse is not None and call.return_lse else None,
        "shares": shares,
    }
    by_rows(kernels.prepare, rows(output), **shared, totals=rows(totals.mT), means=rough_means)
    shared |= {"peaks": rows(peaks.mT), "means": means}
    _run(
        kernels.query_gradients,
        call,
        "QUERIES",
        **shared,
        sinks=call.sinks,
        rough_means=rough_means,
        dq=rows(dq),
        d_sinks=None if call.sinks is None else d_sinks,
        ROUNDED=output.dtype != torch.float32,
    )
    d_keys = rows(dk, real=call.key_mask) if needed[1] else None
    d_values = rows(dv, real=call.key_mask) if needed[2] else None
    shared |= {"GROUP": dq.shape[2] // dk.shape[2], "MAGNIFIED": call.magnifies}
    joint = max(dk.shape[3], dv.shape[3]) <= _WIDEST_JOINT
    for pair in [(d_keys, d_values)] if joint else [(d_keys, None), (None, d_values)]:
        if any(pair):
            _run(kernels.key_gradients, call, "KEYS", **shared, dk=pair[0], dv=pair[1])
    found = list(compress((dq, dk, dv), needed))  # A mask is refused.
    return [*found, d_sinks.data.sum((0, 1, 3))] if needed[4] else found
