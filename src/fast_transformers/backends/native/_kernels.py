"""Each operator's arguments, in the order of its struct in csrc/."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from ..calls import HashBits, KMeans, Scan, Softmax, TopKeys
from . import _library
from ._library import Argument

_NO_LIMIT = 1 << 60
_FEATURES = {"identity": 0, "elu": 1, "unit": 2}


def _contiguous(x: Tensor | None) -> Tensor | None:
    return x if x is None else x.contiguous()


def _expanded(mask: Tensor | None, call: Softmax) -> Tensor | None:
    if mask is None:
        return None
    batch, length, heads, _ = call.q.shape
    return mask.expand(batch, heads, length, call.k.shape[1])


def _softmax_fields(call: Softmax, paired: bool = False) -> tuple[Argument, ...]:
    return (
        call.q,
        call.k,
        call.v,
        _expanded(call.mask, call),
        call.key_mask,
        _contiguous(call.cu_seqlens),
        call.groups,
        call.indices,
        0 if call.seed is None else int(call.seed),
        -_NO_LIMIT if call.first is None else max(-_NO_LIMIT, min(call.first, _NO_LIMIT)),
        _NO_LIMIT if call.last is None else max(-_NO_LIMIT, min(call.last, _NO_LIMIT)),
        call.dropout_threshold,
        call.scale,
        call.dropout_gain,
        call.self_bias,
        torch.get_num_threads(),
        paired,
    )


def _adjacent_channels(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def softmax(call: Softmax) -> tuple[Tensor, ...]:
    build, results = _library.active(), call.empty_results()
    paired = build.has_pair_dots and call.q.dtype == torch.bfloat16 and call.q.shape[3] % 2 == 0
    if paired:
        call = call._replace(q=_adjacent_channels(call.q), k=_adjacent_channels(call.k))
    build.run("softmax", *_softmax_fields(call, paired), *results)
    return results


def softmax_backward(
    call: Softmax,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    q, k, v, mask = call[:4]
    fields = _softmax_fields(call)
    dq = q.new_empty(q.shape)
    dk, dv = (x.new_empty(x.shape, dtype=torch.float32) for x in (k, v))
    copies = d_mask = None
    if mask is not None and needed[3]:
        shared = mask.shape[:2] != (q.shape[0], q.shape[2]) or mask.shape[2] != q.shape[1]
        copies = mask.new_zeros(torch.get_num_threads() if shared else 1, *mask.shape)
        d_mask = _expanded(copies[0], call)
    _library.active().run(
        "softmax_backward",
        *fields,
        *results,
        _or_zeros(gradients[0], results[0]),
        dq,
        dk,
        dv,
        d_mask,
        0 if copies is None or len(copies) == 1 else copies.stride(0),
    )
    found = [dq, dk.to(k.dtype), dv.to(v.dtype), *([] if copies is None else [copies.sum(0)])]
    return list(compress(found, needed))


def _or_zeros(gradient: Tensor | None, output: Tensor) -> Tensor:
    return output.new_zeros(()).expand(output.shape) if gradient is None else gradient


def _readable_gates(call: Scan) -> Scan:
    """A gate of one number per token is read as float32; a wider one is converted row by row."""
    log_decay, beta = call.log_decay, call.beta
    if log_decay is None and beta is None:
        return call
    if log_decay is not None and (log_decay.shape[3] <= 1 or log_decay.dtype == torch.float64):
        log_decay = log_decay.float() if log_decay.shape[3] else None
    return call._replace(log_decay=log_decay, beta=beta if beta is None else beta.float())


def _scan_fields(call: Scan) -> tuple[Argument, ...]:
    return (
        *call[:9],
        _FEATURES[call.feature],
        call.causal,
        call.normalize,
        call.scale,
        call.eps,
        torch.get_num_threads(),
    )


def scan(call: Scan) -> tuple[Tensor, ...]:
    results = output, memory, key_sum, denominators = call.empty_results()
    state = (memory, key_sum) if call.return_state else (None, None)
    fields = _scan_fields(_readable_gates(call))
    _library.active().run("scan", *fields, output, *state, denominators)
    return results


def scan_backward(
    call: Scan,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    readable = _readable_gates(call)
    found = [
        x.new_empty(x.shape) if x is not None and (flag or index < 3) else None
        for index, (x, flag) in enumerate(zip(readable[:7], needed, strict=True))
    ]
    _library.active().run(
        "scan_backward",
        *_scan_fields(readable),
        results[0],
        results[3],
        _or_zeros(gradients[0], results[0]),
        *(gradients[1:] if call.return_state else (None, None)),
        *found,
    )
    return [
        x.new_zeros(x.shape) if gradient is None else gradient.to(x.dtype)
        for x, gradient in compress(zip(call, found, strict=False), needed)
        if isinstance(x, Tensor)
    ]


def top_keys(call: TopKeys) -> tuple[Tensor, ...]:
    results = call.empty_results()
    _library.active().run("top_keys", *_softmax_fields(call.scoring()), *results)
    return results


def hash_bits(call: HashBits) -> tuple[Tensor, ...]:
    results = call.empty_results()
    _library.active().run("hash_bits", *call, *results, torch.get_num_threads())
    return results


def kmeans(call: KMeans) -> tuple[Tensor, ...]:
    results = call.empty_results()
    _library.active().run("kmeans", *call, *results, torch.get_num_threads())
    return results
