"""The calls of csrc/softmax."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..._support import memory
from ..._support.torch_internals.tracing import profiled
from ..calls import Softmax, or_zeros
from . import _int8, _library

SERVES = {"mask", "key_mask", "cu_seqlens", "window", "gathered keys", "dropout"}
SERVES |= {"softcap", "sinks", "alibi", "distance_bias", "return_lse", "int8"}
_NO_LIMIT = 1 << 60


def _limited(position: int) -> int:
    return max(-_NO_LIMIT, min(position, _NO_LIMIT))


def _expanded(mask: Tensor | None, call: Softmax) -> Tensor | None:
    if mask is None:
        return None
    batch, length, heads, _ = call.q.shape
    return mask.expand(batch, heads, length, call.k.shape[1])


def softmax_fields(call: Softmax, paired: bool = False) -> dict[str, Any]:
    return {
        "q": call.q,
        "k": call.k,
        "v": call.v,
        "mask": _expanded(call.mask, call),
        "sinks": call.sinks,
        "alibi": call.alibi,
        "distance_bias": call.distance_bias,
        "key_mask": call.key_mask,
        "cu_seqlens": None if call.cu_seqlens is None else call.cu_seqlens.contiguous(),
        "groups": call.groups,
        "indices": call.indices,
        "seed": 0 if call.seed is None else int(call.seed),
        "first": -_NO_LIMIT if call.first is None else _limited(call.first),
        "last": _NO_LIMIT if call.last is None else _limited(call.last),
        "offset": _limited(call.offset),
        "dropout_threshold": call.dropout_threshold,
        "scale": call.scale,
        "softcap": call.softcap or 0.0,
        "dropout_gain": call.dropout_gain,
        "self_bias": call.self_bias,
        "paired": paired,
        "on_matrix_unit": paired and _library.active().has_matrix_unit,
        "int8": call.int8,
        "fused_dots": call.int8 and _int8.best_dots(1) != "plain",
    }


def _adjacent_channels(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def _gains_by_pairs(build: _library.Build) -> bool:
    """Intel's vector units multiply pairs of bfloat16s more slowly than twice as many floats."""
    return build.has_pair_dots and (build.has_matrix_unit or not _library.is_intel())


def _is_paired(call: Softmax, build: _library.Build) -> bool:
    paired = call.k.dtype == torch.bfloat16 and call.q.shape[3] % 2 == 0 and _gains_by_pairs(build)
    paired = paired and not call.magnifies  # The backward pass sums its scores in another order.
    paired = paired and (call.q.shape[1] > 1)  # A lone query reads its keys as they are.
    return paired and not call.int8 and not (call.has_several_groups and call.keep_wide)


def softmax(call: Softmax) -> tuple[Tensor, ...]:
    build = _library.active()
    results = output, lse, peak, total, wide = call.empty_results()
    if paired := _is_paired(call, build):
        call = call._replace(q=_adjacent_channels(call.q), k=_adjacent_channels(call.k))
    build.run(
        "softmax",
        **softmax_fields(call, paired),
        output=output,
        lse=lse if call.return_lse else None,
        peak=peak,
        total=total,
        wide_output=wide if call.keep_wide else None,
    )
    return results


@profiled
def stored_softmax(
    call: Softmax, adds: bool, store: Tensor, key_heads: range, owners: Tensor | None
) -> Tensor:
    """See `functional.stored`. If it `adds` any, the call's k and v are the new ones."""
    build, output = _library.active(), memory.empty(call.q, call.q.shape)
    fields = softmax_fields(call, _is_paired(call, build))
    fields |= {name: _adjacent_channels(fields[name]) if adds else None for name in "kv"}
    fields |= dict.fromkeys(("lse", "peak", "total", "wide_output"))
    fields |= {"q": call.q.contiguous(), "output": output, "store": store, "owners": owners}
    build.run("stored_softmax", **fields, first_head=key_heads[0], stored_heads=len(key_heads))
    return output


def softmax_backward(
    call: Softmax,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    q, k, v, mask, sinks = call[:5]
    output, _, peak, total, wide = results
    if q.dtype != torch.float32:
        output = wide if call.keep_wide else softmax(call._replace(keep_wide=True))[4]
    dq = memory.empty(q, q.shape, torch.float32 if call.has_several_groups else q.dtype)
    dk, dv = (memory.empty(x, x.shape, torch.float32) for x in (k, v))
    d_mask = mask.new_zeros(mask.shape) if mask is not None and needed[3] else None
    d_sinks = peak.new_zeros(peak.shape) if sinks is not None and needed[4] else None
    _library.active().run(
        "softmax_backward",
        **softmax_fields(call),
        output=output,
        peak=peak,
        total=total,
        d_output=or_zeros(gradients[0], results[0]),
        d_lse=gradients[1] if call.return_lse else None,
        dq=dq,
        dk=dk,
        dv=dv,
        d_mask=_expanded(d_mask, call),
        d_sinks=d_sinks,
    )
    found = [*compress((dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)), needed)]
    if d_mask is not None:
        found.append(d_mask)
    if d_sinks is not None:
        found.append(d_sinks.sum((0, 2)))
    return found
