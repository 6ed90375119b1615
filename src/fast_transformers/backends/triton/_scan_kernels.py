# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The chunked scan: `walk` carries the state from chunk to chunk, and `read` gives the outputs.

A state is a matrix (channels, columns), described as `Rows` whose positions are its channels.
The key sum is the column after the values: the response to one more value, which is always 1.
In REVERSE the same kernels carry the state's gradient back, with queries and keys in each other's
roles, and the gradient of the output for values.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ._decay import across, affinities, grid, halves, load_gate, to_edge
from ._launch import program, split
from ._products import dot
from ._rows import (
    ABSENT,
    Rows,
    find_chunk,
    find_sequence,
    load,
    load_column,
    span,
    store,
    store_column,
)


class Writes(NamedTuple):
    """Each token adds key ⊗ (value, extra) to the state, for every head of a group."""

    k: Rows
    v: Rows
    extra: Any  # Rows of width 1, or ABSENT


class Corrections(NamedTuple):
    """The delta rule: each token adds beta · key ⊗ residual, where residual = target − recall."""

    k: Rows
    targets: Rows
    beta: Rows
    couplings: Rows


@triton.jit
def couple(
    k, beta, decay, couplings, chunks,
    LEVELS: tl.constexpr, TILE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """How the residuals of a chunk act on one another. One program per chunk and key head.

    With A the affinities of each key to the earlier ones, and r what the residuals would be if
    each token came first, they are (I + A β)⁻¹ r = r − C β r. This stores C = (I + A β)⁻¹ A.
    """
    chunk, head = split(program(), k.heads)
    _, _, at = find_chunk(chunks, chunk)
    i, j = grid(chunks.size)
    earlier = tl.where(i > j, affinities(k, head, k, head, decay, at, LEVELS, TILE, PRECISION), 0.0)
    system = earlier * tl.trans(load_column(beta, at, head))
    FINE: tl.constexpr = "ieee" if PRECISION == "ieee" else "tf32"
    inverse = tl.where(i == j, 1.0, 0.0)
    for level in range(LEVELS):  # From the inverses of two halves to that of their block.
        corners = tl.where(halves(level, chunks.size)[0], system, 0.0)
        inverse -= dot(dot(inverse, corners, FINE), inverse, FINE)
    store(couplings, at, head, tl.arange(0, chunks.size), dot(inverse, earlier, FINE))


@triton.jit(do_not_specialize=["sequences", "parts"])
def walk(
    writes, corrections, decay, starts, ends, states, residuals, chunks, sequences, parts,
    REVERSE: tl.constexpr, E: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Takes a state from `starts` to `ends`, which have a row for each part of each sequence.

    If given, `states` receives the state on entering each chunk, and `residuals` those of the
    delta rule. One program per row, key head and E × D tile; the delta rule needs every channel.
    """
    rest, column_tile = split(program(), (starts.width + D - 1) // D)
    rest, channel_tile = split(rest, (starts.length + E - 1) // E)
    row, head = split(rest, starts.heads)
    part, sequence = split(row, sequences)
    columns = column_tile * D + tl.arange(0, D)
    channels = channel_tile * E + tl.arange(0, E)
    sample, first, start, stop = find_sequence(chunks, sequence)
    count = (stop - start + chunks.size - 1) // chunks.size

    state = load(starts, span(row, channel_tile * E, starts.length, E), head, columns)
    for step in range(count * part // parts, count * (part + 1) // parts):
        index = count - 1 - step if REVERSE else step
        at = span(sample, start + index * chunks.size, stop, chunks.size)
        if states is not None:
            store(
                states,
                span(first + index, channel_tile * E, states.length, E),
                head,
                columns,
                state,
            )
        entering, inward, outward = state, 1.0, 1.0
        if decay is not None:
            gate = load_gate(decay, at, head, channels)
            inward, outward = (
                to_edge(gate, REVERSE, PRECISION),
                to_edge(gate, not REVERSE, PRECISION),
            )
            state *= across(gate)[:, None]
        if corrections is not None:
            key, beta = (
                load(corrections.k, at, head, channels),
                load_column(corrections.beta, at, head),
            )
            coupling = load(corrections.couplings, at, head, tl.arange(0, chunks.size))
            if REVERSE:
                coupling = tl.trans(coupling)
            residual = load(corrections.targets, at, head, columns)
            residual -= dot(key, entering, PRECISION) * inward
            residual -= dot(coupling, beta * residual, PRECISION)
            if residuals is not None:
                store(residuals, at, head, columns, residual)
            state += dot(tl.trans(key), beta * outward * residual, PRECISION)
        if writes is not None:
            group = writes.k.heads // starts.heads
            for member in range(group):
                writer = head * group + member
                value = load(writes.v, at, writer, columns)
                if writes.extra is not ABSENT:
                    extra = load_column(writes.extra, at, writer)
                    value = tl.where(columns[None, :] == writes.v.width, extra, value)
                written = load(writes.k, at, writer, channels) * outward
                state += dot(tl.trans(written), value, PRECISION)
    store(ends, span(row, channel_tile * E, ends.length, E), head, columns, state)


@triton.jit
def read(
    q, k, values, decay, states, output, denominators, chunks, scale, eps,
    CAUSAL: tl.constexpr, REVERSE: tl.constexpr, LEVELS: tl.constexpr,
    E: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """What each query (or in REVERSE, each key) gets from the state and from its own chunk.

    `states` has a row per chunk if CAUSAL, or else per sequence; None leaves the state out.
    One program per chunk, head of the output and tile of D columns.
    """
    rest, column_tile = split(program(), (output.width + D - 1) // D)
    chunk, head = split(rest, output.heads)
    group = q.heads // k.heads
    key_head = head if REVERSE else head // group
    sequence, _, at = find_chunk(chunks, chunk)
    columns = column_tile * D + tl.arange(0, D)
    y = tl.full((chunks.size, D), 0, tl.float32)
    total = tl.full((chunks.size,), 0, tl.float32)
    if states is not None:
        for channel in range(0, k.width, E):
            channels = channel + tl.arange(0, E)
            here = span(chunk if CAUSAL else sequence, channel, k.width, E)
            reader = load(k if REVERSE else q, at, head, channels)
            if decay is not None:
                reader *= to_edge(load_gate(decay, at, key_head, channels), REVERSE, PRECISION)
            y += dot(reader, load(states, here, key_head, columns), PRECISION)
            if denominators is not None:
                key_sum = load_column(states, here, key_head, output.width)
                total += tl.sum(reader * tl.trans(key_sum), 1)
    if CAUSAL and REVERSE:
        for member in range(group):
            writer = head * group + member
            weights = affinities(q, writer, k, key_head, decay, at, LEVELS, E, PRECISION)
            y += dot(tl.trans(weights), load(values, at, writer, columns), PRECISION)
    elif CAUSAL:
        weights = affinities(q, head, k, key_head, decay, at, LEVELS, E, PRECISION)
        y += dot(weights, load(values, at, key_head, columns), PRECISION)
        total += tl.sum(weights, 1)
    finish(y, total[:, None], output, denominators, at, head, columns, column_tile, scale, eps)


@triton.jit
def finish(y, total, output, denominators, at, head, columns, column_tile, scale, eps):
    """Scales, normalises and stores a tile of the output."""
    y *= scale
    if denominators is not None:
        total = total * scale + eps
        y /= tl.where(total == 0, 1.0, total)
        if column_tile == 0:
            store_column(denominators, at, head, total)
    store(output, at, head, columns, y)
