# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The scan's gradients for queries, keys and decay, from the states and their gradients.

A log-decay's gradient is summed over just the terms that cross its token. The usual difference
q·dq − k·dk is shorter, but under strong decay it leaves only rounding error.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ._chunks import find_chunk
from ._decay import across, between, grid, halves, load_gate, sum_over, to_edge
from ._launch import program, split
from ._products import dot
from ._rows import ABSENT, Rows, load, load_vector, operand, span, store, store_vector


class Reading(NamedTuple):
    """The gradients of what tokens read. Those of a denominator, weights or decay may be ABSENT."""

    dy: Rows  # of the numerator
    d_total: Any  # of the denominator
    d_weights: Any  # of q_i·k_j within a chunk; a decay per channel is not applied yet
    d_decay: Any  # of a decay per head, by way of those weights
    # Token i read the keys j ≤ i − lag. Triton 3.6 loses the constants of any tuple that comes
    # after the last constant of the tuple around it, so this constexpr must stay last.
    lag: Any


@triton.jit
def weight_gradients(
    reading, values, weights, decay, sequences,
    D: tl.constexpr, SIZE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Fills in a `reading`. One program per chunk and head."""
    chunk, head = split(program(), weights.heads)
    key_head = head // (weights.heads // values.heads)
    at, tokens = find_chunk(sequences, chunk, SIZE)[2], tl.arange(0, SIZE)
    i, j = grid(SIZE)
    d_weights = tl.full((SIZE, SIZE), 0, tl.float32)
    for column in range(0, values.width, D):
        columns = column + tl.arange(0, D)
        value = operand(values, at, key_head, columns)
        d_weights += dot(operand(reading.dy, at, head, columns), tl.trans(value), PRECISION)
    if reading.d_total is not ABSENT:
        d_weights += load_vector(reading.d_total, at, head)[:, None]
    d_weights = tl.where(j <= i - reading.lag, d_weights, 0.0)
    if decay is not None:
        terms = d_weights * load(weights, at, head, tokens)
        from_here_on = dot(tl.where(j >= i, 1.0, 0.0), terms, PRECISION)
        store_vector(reading.d_decay, at, head, tl.sum(tl.where(j < i, from_here_on, 0.0), 1))
        d_weights *= between(load_gate(decay, at, key_head, None))
    store(reading.d_weights, at, head, tokens, d_weights)


@triton.jit
def _through_reading(
    reading, query, key, gate, d_key, d_gate, states, at, here, head, key_head,
    LEVELS: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The gradient of queries that read the state and their chunk; d_key and d_gate, added to."""
    SIZE: tl.constexpr = query.shape[0]
    i, j = grid(SIZE)
    d_query = tl.full(query.shape, 0, tl.float32)
    for column in range(0, reading.dy.width, D):
        columns = column + tl.arange(0, D)
        state = operand(states, here, key_head, columns)
        d_query += dot(operand(reading.dy, at, head, columns), tl.trans(state), PRECISION)
    if reading.d_total is not ABSENT:
        key_sum = load_vector(states, here, key_head, reading.dy.width)
        d_query += load_vector(reading.d_total, at, head)[:, None] * key_sum[None, :]
    if gate is not None:
        d_query *= to_edge(gate, False, PRECISION)
        d_gate += sum_over(j >= i, d_query * query, gate, PRECISION)
    if reading.d_weights is not ABSENT:
        d_weights = operand(reading.d_weights, at, head, tl.arange(0, SIZE))
        if gate is not None and gate.shape[1] > 1:
            for level in range(LEVELS):
                pairs, to_middle = halves(level, SIZE)
                factor = tl.exp(sum_over(to_middle, gate, gate, PRECISION))
                d_pairs = tl.where(pairs, d_weights, 0.0)
                later = dot(d_pairs, key * factor, PRECISION) * factor
                earlier = dot(tl.trans(d_pairs), query * factor, PRECISION) * factor
                d_query += later
                d_key += earlier
                terms = later * query + earlier * key
                d_gate += sum_over(tl.trans(to_middle), terms, gate, PRECISION)
            d_weights = tl.where(i == j, d_weights, 0.0)
        d_query += dot(d_weights, key, PRECISION)
        d_key += dot(tl.trans(d_weights), query, PRECISION)
    return d_query, d_key, d_gate


@triton.jit
def _through_features(gradient, features, x):
    """The slope of elu(x) + 1 is its own value, up to 1."""
    if x.elu:
        gradient *= tl.where(features > 1, 1.0, features)
    return gradient


@triton.jit
def gradients(
    q, k, values, decay, states, d_states, reading, recall, dq, dk, d_decay, sequences,
    CAUSAL: tl.constexpr, GROUP: tl.constexpr, LEVELS: tl.constexpr,
    E: tl.constexpr, D: tl.constexpr, SIZE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program per chunk, key head and tile of E channels.

    Under the delta rule a key is also a query for the earlier tokens, whose reading is `recall`.
    For a decay per head, `d_decay` has a column per tile, which the caller adds up.
    """
    rest, tile = split(program(), (k.width + E - 1) // E)
    chunk, key_head = split(rest, k.heads)
    sequence, _, at = find_chunk(sequences, chunk, SIZE)
    channels = tile.to(tl.int32) * E + tl.arange(0, E)
    here = span(chunk if CAUSAL else sequence, tile * E, k.width, E)

    d_key = tl.full((SIZE, E), 0, tl.float32)
    carried = tl.full((E,), 0, tl.float32)
    for column in range(0, values.width, D):
        columns = column + tl.arange(0, D)
        d_state = operand(d_states, here, key_head, columns)
        d_key += dot(operand(values, at, key_head, columns), tl.trans(d_state), PRECISION)
        if decay is not None:
            terms = load(states, here, key_head, columns) * d_state
            carried += tl.sum(tl.where(columns[None, :] < values.width, terms, 0.0), 1)
    if states.width > values.width:
        d_key_sum = load_vector(d_states, here, key_head, values.width)
        d_key += d_key_sum[None, :]
        carried += load_vector(states, here, key_head, values.width) * d_key_sum

    key = operand(k, at, key_head, channels)
    gate, d_gate = None, 0.0
    if decay is not None:
        gate = load_gate(decay, at, key_head, channels)
        d_key *= to_edge(gate, True, PRECISION)
        i, j = grid(SIZE)
        d_gate = sum_over(j < i, d_key * key, gate, PRECISION)
        carried *= across(gate)
        d_gate += tl.sum(carried, 0) if decay.width == 1 else carried[None, :]

    for member in range(GROUP):
        head = key_head * GROUP + member
        query = operand(q, at, head, channels)
        d_query, d_key, d_gate = _through_reading(
            reading, query, key, gate, d_key, d_gate, states, at, here, head, key_head,
            LEVELS, D, PRECISION,
        )  # fmt: skip
        store(dq, at, head, channels, _through_features(d_query, query, q))
    if recall is not None:
        as_query, d_key, d_gate = _through_reading(
            recall, key, key, gate, d_key, d_gate, states, at, here, key_head, key_head,
            LEVELS, D, PRECISION,
        )  # fmt: skip
        d_key += as_query

    store(dk, at, key_head, channels, _through_features(d_key, key, k))
    if decay is not None and decay.width == 1:
        store_vector(d_decay, at, key_head, tl.sum(d_gate, 1), tile)
    elif decay is not None:
        store(d_decay, at, key_head, channels, d_gate)
