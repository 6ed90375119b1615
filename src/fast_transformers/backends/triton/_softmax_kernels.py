# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Softmax attention over a band of keys, a tile at a time. Each result has a single writer."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..calls import DROPOUT_BITS
from ._launch import program, split
from ._products import dot
from ._rows import find_chunk, find_sequence, is_real, load, load_column, span, store, store_column

_SPARE_BITS = tl.constexpr(32 - DROPOUT_BITS)


class Dropout(NamedTuple):
    seed: Tensor
    threshold: int
    gain: float


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _dropout_factors(dropout, q, head, queries, keys):
    """0 or the gain for each weight, from the same bits as the portable back end draws."""
    seed = tl.load(dropout.seed).to(tl.uint32, bitcast=True)
    stream = (queries[0] * q.heads + head).to(tl.uint32)
    row = _mix(_mix(seed + stream) + queries[1].to(tl.uint32))
    column = _mix(_mix(seed ^ 0xFFFFFFFF) + keys[1].to(tl.uint32))
    bits = _mix(row[:, None] ^ column[None, :]) >> _SPARE_BITS
    return tl.where(bits.to(tl.int32) >= dropout.threshold, dropout.gain, 0.0)


@triton.jit
def _band(others, sequence, start, first, last, SIZE: tl.constexpr):
    """The run of `others` that lies `first` to `last` after any of SIZE positions from `start`."""
    _, _, low, high = find_sequence(others, sequence)
    return tl.maximum(low, start + first), tl.minimum(high, start + SIZE + last)


@triton.jit
def _scores(query, key, k, queries, keys, first, last, scale, PRECISION: tl.constexpr):
    """(queries, keys); −inf where a key is not allowed."""
    i, j = queries[1][:, None], keys[1][None, :]
    allowed = queries[2][:, None] & is_real(k, keys)[None, :] & (j >= i + first) & (j <= i + last)
    return tl.where(allowed, dot(query, tl.trans(key), PRECISION) * scale, -float("inf"))


@triton.jit(do_not_specialize=["first", "last"])
def attend(
    q, k, v, output, peaks, totals, query_chunks, key_chunks, first, last, scale, dropout,
    E: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program per chunk of queries and head."""
    chunk, head = split(program(), q.heads)
    key_head = head // (q.heads // k.heads)
    sequence, start, queries = find_chunk(query_chunks, chunk)
    channels, columns = tl.arange(0, E), tl.arange(0, D)
    query = load(q, queries, head, channels)
    peak = tl.full((query_chunks.size,), -float("inf"), tl.float32)
    total = tl.full((query_chunks.size,), 0, tl.float32)
    y = tl.full((query_chunks.size, D), 0, tl.float32)
    low, high = _band(key_chunks, sequence, start, first, last, query_chunks.size)
    for position in range(low, high, key_chunks.size):
        keys = span(queries[0], position, high, key_chunks.size)
        key = load(k, keys, key_head, channels)
        scores = _scores(query, key, k, queries, keys, first, last, scale, PRECISION)
        highest = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(highest == -float("inf"), 0.0, highest)
        weights, shrink = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        total = total * shrink + tl.sum(weights, 1)
        if dropout is not None:
            weights *= _dropout_factors(dropout, q, head, queries, keys)
        y = y * shrink[:, None] + dot(weights, load(v, keys, key_head, columns), PRECISION)
        peak = highest
    store(output, queries, head, columns, y / tl.where(total == 0, 1.0, total)[:, None])
    store_column(peaks, queries, head, tl.where(total == 0, 0.0, peak)[:, None])
    store_column(totals, queries, head, total[:, None])


@triton.jit
def _differentiate(scores, d_weights, q, head, queries, keys, peaks, totals, means, dropout):
    """The weights after dropout, and the gradient of the scores. `means` is dy·y."""
    total = load_column(totals, queries, head)
    weights = tl.exp(scores - load_column(peaks, queries, head))
    weights *= 1 / tl.where(total == 0, 1.0, total)
    applied = weights
    if dropout is not None:
        applied = weights * _dropout_factors(dropout, q, head, queries, keys)
    return applied, applied * d_weights - weights * load_column(means, queries, head)


@triton.jit(do_not_specialize=["first", "last"])
def query_gradients(
    q, k, v, dy, dq, peaks, totals, means, query_chunks, key_chunks, first, last, scale, dropout,
    E: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program per chunk of queries and head."""
    chunk, head = split(program(), q.heads)
    key_head = head // (q.heads // k.heads)
    sequence, start, queries = find_chunk(query_chunks, chunk)
    channels, columns = tl.arange(0, E), tl.arange(0, D)
    query, cotangent = load(q, queries, head, channels), load(dy, queries, head, columns)
    d_query = tl.full((query_chunks.size, E), 0, tl.float32)
    low, high = _band(key_chunks, sequence, start, first, last, query_chunks.size)
    for position in range(low, high, key_chunks.size):
        keys = span(queries[0], position, high, key_chunks.size)
        key, value = load(k, keys, key_head, channels), load(v, keys, key_head, columns)
        scores = _scores(query, key, k, queries, keys, first, last, scale, PRECISION)
        d_weights = dot(cotangent, tl.trans(value), PRECISION)
        d_scores = _differentiate(
            scores, d_weights, q, head, queries, keys, peaks, totals, means, dropout
        )[1]
        d_query += dot(d_scores, key, PRECISION)
    store(dq, queries, head, channels, d_query * scale)


@triton.jit(do_not_specialize=["first", "last"])
def key_gradients(
    q, k, v, dy, dk, dv, peaks, totals, means, query_chunks, key_chunks, first, last, scale,
    dropout, E: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program per chunk of keys and key head."""
    chunk, key_head = split(program(), k.heads)
    group = q.heads // k.heads
    sequence, start, keys = find_chunk(key_chunks, chunk)
    channels, columns = tl.arange(0, E), tl.arange(0, D)
    key, value = load(k, keys, key_head, channels), load(v, keys, key_head, columns)
    d_key = tl.full((key_chunks.size, E), 0, tl.float32)
    d_value = tl.full((key_chunks.size, D), 0, tl.float32)
    low, high = _band(query_chunks, sequence, start, -last, -first, key_chunks.size)
    for member in range(group):
        head = key_head * group + member
        for position in range(low, high, query_chunks.size):
            queries = span(keys[0], position, high, query_chunks.size)
            query, cotangent = load(q, queries, head, channels), load(dy, queries, head, columns)
            scores = _scores(query, key, k, queries, keys, first, last, scale, PRECISION)
            d_weights = dot(cotangent, tl.trans(value), PRECISION)
            weights, d_scores = _differentiate(
                scores, d_weights, q, head, queries, keys, peaks, totals, means, dropout
            )
            d_value += dot(tl.trans(weights), cotangent, PRECISION)
            d_key += dot(tl.trans(d_scores), query, PRECISION)
    store(dk, keys, key_head, channels, d_key * scale)
    store(dv, keys, key_head, columns, d_value)
