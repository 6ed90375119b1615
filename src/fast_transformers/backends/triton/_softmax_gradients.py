# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The gradients of softmax attention.

Registers have room for one sum as wide as a head of 128. So where there are two, the kernels go
over the band twice and compute the scores again.
"""

import triton
import triton.language as tl

from ._chunks import find_chunk
from ._launch import program, split
from ._products import dot
from ._rows import is_real, load, load_vector, operand, span, store, store_vector
from ._scores import band, dropped, over_band, score


@triton.jit
def prepare(
    x, dy, d_lse, totals, shares, means, sequences, SIZE: tl.constexpr, WIDTH: tl.constexpr
):
    """For each row x of the output, stores its share, 1 / total, and its mean, dy·x.

    A query without keys or without a gradient may hold anything, and gets 0 for both.
    """
    chunk, head = split(program(), x.heads)
    at, columns = find_chunk(sequences, chunk, SIZE)[2], tl.arange(0, WIDTH)
    total, cotangent = load_vector(totals, at, head), load(dy, at, head, columns)
    in_use = tl.max((cotangent != 0).to(tl.int32), 1) > 0
    if d_lse is not None:
        in_use |= load_vector(d_lse, at, head) != 0
    in_use &= total != 0
    mean = tl.sum(cotangent * load(x, at, head, columns), 1)
    store_vector(shares, at, head, tl.where(in_use, 1 / total, 0.0))
    store_vector(means, at, head, tl.where(in_use, mean, 0.0))


@triton.jit
def _through_softmax(weights, applied, d_weights, mean):
    """The scores' gradient, from the weights before and after dropout. `mean` is dy·y."""
    # A weight of 1 cannot move. Its difference is rounding error, which the scale multiplies.
    return (applied * d_weights - weights * mean) * tl.where(weights == 1, 0.0, 1.0)


@over_band
def query_gradients(
    q, k, v, sinks, peaks, shares, rough_means, dy, d_lse, dq, d_sinks, means,
    of_queries, of_keys, scoring, dropout, first, last, offset,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
    E: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr, ROUNDED: tl.constexpr,
):  # fmt: skip
    """One program per chunk of queries and head. `d_sinks` gets each query's term.

    If y and the products' operands are ROUNDED, each row of the scores' gradient has a wrong sum,
    which an offset that the keys share multiplies. So that excess times the mean key is taken back
    out, and `key_gradients` gets corrected `means`.
    """
    chunk, head = split(program(), q.heads)
    key_head = head // (q.heads // k.heads)
    sequence, start, rows = find_chunk(of_queries, chunk, QUERIES)
    channels, columns = tl.arange(0, E), tl.arange(0, D)
    lags = tl.arange(0, KEYS)[None, :] - tl.arange(0, QUERIES)[:, None]
    share, mean = load_vector(shares, rows, head), load_vector(rough_means, rows, head)
    queries = rows[0], rows[1], share != 0
    query, cotangent = operand(q, queries, head, channels), operand(dy, queries, head, columns)
    peak, push = load_vector(peaks, queries, head), tl.zeros_like(mean)
    if d_lse is not None:
        push = load_vector(d_lse, queries, head)

    d_query = tl.full((QUERIES, E), 0, tl.float32)
    excess, rounding, mass = tl.zeros_like(mean), tl.zeros_like(mean), tl.zeros_like(mean)
    low, high = band(of_keys, sequence, start, rows, first, last)
    for position in range(low, high, KEYS):
        keys = span(rows[0], position, high, KEYS)
        key = operand(k, keys, key_head, channels)
        products = dot(query, tl.trans(key), PRECISION)
        real, gap = queries[2][:, None] & is_real(k, keys)[None, :], position - start
        scores, slopes = score(products, scoring, head, real, lags, gap, first, last, offset)
        weights = tl.exp(scores - peak[:, None]) * share[:, None]
        stream = rows[0] * q.heads + head
        applied = dropped(weights, dropout, stream, rows[1][:, None], keys[1][None, :])
        d_weights = dot(cotangent, tl.trans(operand(v, keys, key_head, columns)), PRECISION)
        d_scores = _through_softmax(weights, applied, d_weights, mean[:, None])
        excess += tl.sum(d_scores, 1)
        if d_lse is not None:
            d_scores += weights * push[:, None]
        d_scores *= slopes
        d_query += dot(d_scores, key, PRECISION)
        if ROUNDED:
            mass += tl.sum(weights * slopes, 1)
            rounding += tl.sum(d_scores.to(q.data.dtype.element_ty).to(tl.float32) - d_scores, 1)

    if sinks is not None:
        sunk = tl.where(queries[2], tl.exp(tl.load(sinks + head) - peak) * share, 0.0)
        excess -= sunk * mean
    if ROUNDED:
        mean += excess
    store_vector(means, rows, head, mean)
    if sinks is not None:
        store_vector(d_sinks, rows, head, sunk * (push - mean))

    if ROUNDED:
        # Counted in this unit, an excess that is tiny does not vanish from float16.
        excess += rounding / tl.where(mass == 0, 1.0, mass)
        unit = tl.maximum(tl.abs(excess), 1e-12)
        d_query *= (1 / unit)[:, None]
        share *= -excess / unit
        for position in range(low, high, KEYS):
            keys = span(rows[0], position, high, KEYS)
            key = operand(k, keys, key_head, channels)
            products = dot(query, tl.trans(key), PRECISION)
            real, gap = queries[2][:, None] & is_real(k, keys)[None, :], position - start
            scores, slopes = score(products, scoring, head, real, lags, gap, first, last, offset)
            d_query += dot(tl.exp(scores - peak[:, None]) * share[:, None] * slopes, key, PRECISION)
        d_query *= unit[:, None]
    store(dq, rows, head, channels, d_query * scoring.scale)


@over_band
def key_gradients(
    q, k, v, peaks, shares, means, dy, d_lse, dk, dv,
    of_queries, of_keys, scoring, dropout, first, last, offset,
    MAGNIFIED: tl.constexpr, GROUP: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    E: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program per chunk of keys and key head, in tiles of keys × queries.

    Either of `dk` and `dv` may be None.
    """
    chunk, key_head = split(program(), k.heads)
    sequence, start, keys = find_chunk(of_keys, chunk, KEYS)
    channels, columns = tl.arange(0, E), tl.arange(0, D)
    lags = tl.arange(0, KEYS)[:, None] - tl.arange(0, QUERIES)[None, :]
    key, value = operand(k, keys, key_head, channels), operand(v, keys, key_head, columns)
    d_key = tl.full((KEYS, E), 0, tl.float32)
    d_value = tl.full((KEYS, D), 0, tl.float32)
    low, high = band(of_queries, sequence, start, keys, -last, -first)
    for member in range(GROUP):
        head = key_head * GROUP + member
        for position in range(low, high, QUERIES):
            rows = span(keys[0], position, high, QUERIES)
            share = load_vector(shares, rows, head)
            queries = rows[0], rows[1], share != 0
            query = operand(q, queries, head, channels)
            cotangent = operand(dy, queries, head, columns)
            if MAGNIFIED:  # The very product of `attend`, lest it round otherwise.
                products = tl.trans(dot(query, tl.trans(key), PRECISION))
            else:
                products = dot(key, tl.trans(query), PRECISION)
            # Padded keys need no mask: they are rows of their own, which `store` clears.
            real, gap = queries[2][None, :], start - position
            scores, slopes = score(products, scoring, head, real, lags, gap, first, last, offset)
            weights = tl.exp(scores - load_vector(peaks, queries, head)[None, :]) * share[None, :]
            stream = keys[0] * q.heads + head
            applied = dropped(weights, dropout, stream, rows[1][None, :], keys[1][:, None])
            if dv is not None:
                d_value += dot(applied, cotangent, PRECISION)
            if dk is not None:
                d_weights = dot(value, tl.trans(cotangent), PRECISION)
                mean = load_vector(means, queries, head)[None, :]
                d_scores = _through_softmax(weights, applied, d_weights, mean)
                if d_lse is not None:
                    d_scores += weights * load_vector(d_lse, queries, head)[None, :]
                d_key += dot(d_scores * slopes, query, PRECISION)
    if dk is not None:
        store(dk, keys, key_head, channels, d_key * scoring.scale)
    if dv is not None:
        store(dv, keys, key_head, columns, d_value)
