"""The softmax operator: its tiles and launches."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..calls import Softmax
from . import _softmax_kernels as kernels
from ._launch import launch, tile_for
from ._products import precision_for, row_dots
from ._rows import cut, rows

_TILE_BYTES = 1 << 14  # A chunk of q, k or v. Several must fit into shared memory together.


def _plan(call: Softmax, peaks: Tensor, totals: Tensor) -> tuple[dict[str, Any], int, int]:
    """The arguments of every kernel, and the number of programs over queries and over keys."""
    q, k, v = call[:3]
    width, value_width = tile_for(q.shape[3]), tile_for(v.shape[3])
    size = min(_TILE_BYTES // max(width, value_width), 128) // q.element_size()
    query_chunks, query_count = cut(q, call.cu_seqlens, size)
    key_chunks, key_count = cut(k, call.cu_seqlens, size)
    far = q.shape[1] + k.shape[1]

    def limit(reach: int | None, default: int) -> int:
        return default if reach is None else max(-far, min(reach, far))

    dropout = None
    if call.seed is not None:
        dropout = kernels.Dropout(call.seed, call.dropout_threshold, call.dropout_gain)
    arguments = {
        "q": rows(q),
        "k": rows(k, real=call.key_mask),
        "v": rows(v, real=call.key_mask),
        "peaks": rows(peaks.mT),
        "totals": rows(totals.mT),
        "query_chunks": query_chunks,
        "key_chunks": key_chunks,
        "first": limit(call.first, -far),
        "last": limit(call.last, far),
        "scale": call.scale,
        "dropout": dropout,
        "E": width,
        "D": value_width,
        "PRECISION": precision_for(q.dtype),
        "num_stages": 1 if q.dtype == torch.float32 else 2,
    }
    return arguments, query_count * q.shape[2], key_count * k.shape[2]


def forward(call: Softmax) -> Sequence[Tensor]:
    output, peaks, totals = results = call.empty_results()
    arguments, programs, _ = _plan(call, peaks, totals)
    launch(kernels.attend, output.device, programs, **arguments, output=rows(output))
    return results


def backward(
    call: Softmax,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    output, peaks, totals = results
    dy = rows(torch.zeros_like(output) if gradients[0] is None else gradients[0])
    arguments, query_programs, key_programs = _plan(call, peaks, totals)
    arguments |= {"dy": dy, "means": rows(row_dots(dy, rows(output)))}
    dq, dk, dv = (x.new_empty(x.shape) for x in call[:3])
    if needed[0]:
        launch(kernels.query_gradients, dq.device, query_programs, **arguments, dq=rows(dq))
    if needed[1] or needed[2]:
        arguments |= {"dk": rows(dk, real=call.key_mask), "dv": rows(dv, real=call.key_mask)}
        arguments["num_stages"] = 1  # It has the most tiles in shared memory.
        launch(kernels.key_gradients, dk.device, key_programs, **arguments)
    return list(compress((dq, dk, dv), needed))
