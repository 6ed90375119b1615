# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Softmax attention over a band of keys, a tile at a time. Each result has a single writer."""

import triton.language as tl

from ._chunks import find_chunk
from ._launch import program, split
from ._products import dot
from ._rows import is_real, operand, span, store, store_vector
from ._scores import band, dropped, over_band, score


@over_band
def attend(
    q, k, v, sinks, output, lse, peaks, totals,
    of_queries, of_keys, scoring, dropout, first, last, offset,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
    E: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program per chunk of queries and head."""
    chunk, head = split(program(), q.heads)
    key_head = head // (q.heads // k.heads)
    sequence, start, queries = find_chunk(of_queries, chunk, QUERIES)
    channels, columns = tl.arange(0, E), tl.arange(0, D)
    lags = tl.arange(0, KEYS)[None, :] - tl.arange(0, QUERIES)[:, None]
    query = operand(q, queries, head, channels)
    peak = tl.full((QUERIES,), -float("inf"), tl.float32)
    if sinks is not None:
        peak = tl.zeros_like(peak) + tl.load(sinks + head)
    total = tl.where(peak == -float("inf"), 0.0, tl.exp(peak - peak))
    y = tl.full((QUERIES, D), 0, tl.float32)
    low, high = band(of_keys, sequence, start, queries, first, last)
    for position in range(low, high, KEYS):
        keys = span(queries[0], position, high, KEYS)
        products = dot(query, tl.trans(operand(k, keys, key_head, channels)), PRECISION)
        real = is_real(k, keys)[None, :]
        scores = score(products, scoring, head, real, lags, position - start, first, last, offset)[
            0
        ]
        highest = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(highest == -float("inf"), 0.0, highest)
        weights, shrink = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        total = total * shrink + tl.sum(weights, 1)
        stream = queries[0] * q.heads + head
        weights = dropped(weights, dropout, stream, queries[1][:, None], keys[1][None, :])
        y = y * shrink[:, None] + dot(weights, operand(v, keys, key_head, columns), PRECISION)
        peak = highest
    store(output, queries, head, columns, y * (1 / tl.where(total == 0, 1.0, total))[:, None])
    store_vector(peaks, queries, head, tl.where(total == 0, 0.0, peak))
    store_vector(totals, queries, head, total)
    if lse is not None:
        store_vector(lse, queries, head, peak + tl.log(total))
