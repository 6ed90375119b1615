# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The scan's gradients for queries, keys and decay, from the states and their gradients.

A log-decay's gradient is summed over just the terms that cross its token. The usual difference
q·dq − k·dk is shorter, but under strong decay it leaves only rounding error.
"""

import triton
import triton.language as tl

from ._decay import across, between, grid, halves, load_gate, sum_over, to_edge
from ._launch import program, split
from ._products import dot
from ._rows import find_chunk, load, load_column, span, store


@triton.jit
def _through_affinities(d_weights, query, key, gate, LEVELS: tl.constexpr, PRECISION: tl.constexpr):
    """The gradients of query, key and gate, given that of their affinities (0 for j > i)."""
    SIZE: tl.constexpr = query.shape[0]
    i, j = grid(SIZE)
    d_gate = 0.0
    if gate is None or gate.shape[1] == 1:
        if gate is not None:
            d_weights *= between(gate)
            terms = d_weights * dot(query, tl.trans(key), PRECISION)
            from_here_on = dot(tl.where(j >= i, 1.0, 0.0), terms, PRECISION)
            d_gate = tl.sum(tl.where(j < i, from_here_on, 0.0), 1)[:, None]
        d_query, d_key = dot(d_weights, key, PRECISION), dot(tl.trans(d_weights), query, PRECISION)
    else:
        own = tl.sum(tl.where(i == j, d_weights, 0.0), 1)[:, None]
        d_query, d_key, d_gate = own * key, own * query, tl.zeros_like(gate)
        for level in range(LEVELS):
            pairs, to_middle = halves(level, SIZE)
            factor = tl.exp(sum_over(to_middle, gate, gate, PRECISION))
            d_pairs = tl.where(pairs, d_weights, 0.0)
            later = dot(d_pairs, key * factor, PRECISION) * factor
            earlier = dot(tl.trans(d_pairs), query * factor, PRECISION) * factor
            d_query += later
            d_key += earlier
            d_gate += sum_over(tl.trans(to_middle), later * query + earlier * key, gate, PRECISION)
    return d_query, d_key, d_gate


@triton.jit
def _through_reading(
    query, key, gate, dy, d_total, values, states, at, here, head, key_head,
    LAG: tl.constexpr, LEVELS: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The same, for queries that read the state and the keys j ≤ i − LAG (None: no keys)."""
    SIZE: tl.constexpr = query.shape[0]
    i, j = grid(SIZE)
    d_query = tl.zeros_like(query)
    d_weights = tl.full((SIZE, SIZE), 0, tl.float32)
    for column in range(0, values.width, D):
        columns = column + tl.arange(0, D)
        cotangent = load(dy, at, head, columns)
        d_query += dot(cotangent, tl.trans(load(states, here, key_head, columns)), PRECISION)
        if LAG is not None:
            d_weights += dot(cotangent, tl.trans(load(values, at, key_head, columns)), PRECISION)
    if d_total is not None:
        extra = load_column(d_total, at, head)
        d_query += extra * tl.trans(load_column(states, here, key_head, values.width))
        d_weights += extra
    d_key, d_gate = 0.0, 0.0
    if gate is not None:
        d_query *= to_edge(gate, False, PRECISION)
        d_gate = sum_over(j >= i, d_query * query, gate, PRECISION)
    if LAG is not None:
        d_weights = tl.where(j <= i - LAG, d_weights, 0.0)
        local = _through_affinities(d_weights, query, key, gate, LEVELS, PRECISION)
        d_query, d_key, d_gate = d_query + local[0], local[1], d_gate + local[2]
    return d_query, d_key, d_gate


@triton.jit
def _through_features(gradient, features, x):
    """The slope of elu(x) + 1 is its own value, up to 1."""
    if x.elu:
        gradient *= tl.where(features > 1, 1.0, features)
    return gradient


@triton.jit
def gradients(
    q, k, values, decay, states, d_states, dy, d_total, d_recall, dq, dk, d_decay, chunks,
    CAUSAL: tl.constexpr, LEVELS: tl.constexpr,
    E: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program per chunk, key head and tile of E channels.

    `dy` and `d_total` are the gradients of the numerator and the denominator. Under the delta rule
    a key is also a query for the earlier tokens, and `d_recall` is the gradient of what it reads.
    For a decay per head, `d_decay` has a column per tile, which the caller adds up.
    """
    rest, tile = split(program(), (k.width + E - 1) // E)
    chunk, key_head = split(rest, k.heads)
    sequence, _, at = find_chunk(chunks, chunk)
    channels = tile * E + tl.arange(0, E)
    here = span(chunk if CAUSAL else sequence, tile * E, k.width, E)
    key = load(k, at, key_head, channels)

    d_key = tl.zeros_like(key)
    for column in range(0, values.width, D):
        columns = column + tl.arange(0, D)
        d_state = load(d_states, here, key_head, columns)
        d_key += dot(load(values, at, key_head, columns), tl.trans(d_state), PRECISION)
    if states.width > values.width:
        d_key += tl.trans(load_column(d_states, here, key_head, values.width))

    gate, d_gate = None, 0.0
    if decay is not None:
        gate = load_gate(decay, at, key_head, channels)
        d_key *= to_edge(gate, True, PRECISION)
        carried = tl.full((E,), 0, tl.float32)
        for column in range(0, states.width, D):
            columns = column + tl.arange(0, D)
            state = load(states, here, key_head, columns)
            carried += tl.sum(state * load(d_states, here, key_head, columns), 1)
        i, j = grid(chunks.size)
        d_gate = sum_over(j < i, d_key * key, gate, PRECISION)
        carried *= across(gate)
        d_gate += tl.sum(carried, 0) if decay.width == 1 else carried[None, :]

    group = q.heads // k.heads
    for member in range(group):
        head = key_head * group + member
        query = load(q, at, head, channels)
        found = _through_reading(
            query, key, gate, dy, d_total, values, states, at, here, head, key_head,
            0 if CAUSAL else None, LEVELS, D, PRECISION,
        )  # fmt: skip
        store(dq, at, head, channels, _through_features(found[0], query, q))
        d_key += found[1]
        d_gate += found[2]
    if d_recall is not None:
        recalled = _through_reading(
            key, key, gate, d_recall, None, values, states, at, here, key_head, key_head,
            1, LEVELS, D, PRECISION,
        )  # fmt: skip
        d_key += recalled[0] + recalled[1]
        d_gate += recalled[2]

    store(dk, at, key_head, channels, _through_features(d_key, key, k))
    if decay is not None:
        store(
            d_decay, at, key_head, tile + tl.arange(0, 1) if decay.width == 1 else channels, d_gate
        )
