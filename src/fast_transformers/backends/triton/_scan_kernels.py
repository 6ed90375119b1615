# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The chunked scan: `walk` carries the state from chunk to chunk, and `read` gives the outputs.

A state is a matrix (channels, columns), described as `Rows` whose positions are its channels.
The key sum is the column after the values: the response to one more value, which is always 1.
In REVERSE the same kernels carry the state's gradient back, with queries and keys in each other's
roles, and the gradient of the output for values. Queries and keys arrive with their decay applied.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ._chunks import find_chunk, find_sequence
from ._launch import program, split
from ._products import dot
from ._rows import ABSENT, Rows, load, load_vector, operand, span, store, store_vector


class Writes(NamedTuple):
    """Each token adds key ⊗ (value, extra) to the state, for every head of a group."""

    k: Rows
    v: Rows
    extra: Any  # Rows of width 1, or ABSENT


class Corrections(NamedTuple):
    """The delta rule: each token adds beta · writer ⊗ residual, its target less what it recalls."""

    readers: Rows
    writers: Rows
    targets: Rows
    beta: Rows
    couplings: Rows


@triton.jit(do_not_specialize=["count", "parts"])
def walk(
    writes, corrections, fades, starts, ends, states, residuals, sequences, count, parts,
    REVERSE: tl.constexpr, GROUP: tl.constexpr,
    E: tl.constexpr, D: tl.constexpr, SIZE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Takes a state from `starts` to `ends`, which have a row for each part of `count` sequences.

    If given, `states` receives the state on entering each chunk, and `residuals` those of the
    delta rule. One program per row, key head and E × D tile; the delta rule needs every channel.
    """
    rest, column_tile = split(program(), (starts.width + D - 1) // D)
    rest, channel_tile = split(rest, (starts.length + E - 1) // E)
    row, head = split(rest, starts.heads)
    part, sequence = split(row, count)
    columns = column_tile.to(tl.int32) * D + tl.arange(0, D)
    channel = channel_tile.to(tl.int32) * E
    channels = channel + tl.arange(0, E)
    sample, first, start, stop = find_sequence(sequences, sequence, SIZE)
    chunks = (stop - start + SIZE - 1) // SIZE

    state = load(starts, span(row, channel, starts.length, E), head, columns)
    for step in range(chunks * part // parts, chunks * (part + 1) // parts):
        index = chunks - 1 - step if REVERSE else step
        at = span(sample, start + index * SIZE, stop, SIZE)
        here = span(first + index, channel, starts.length, E)
        if states is not None:
            store(states, here, head, columns, state)
        if corrections is not None:
            beta = load_vector(corrections.beta, at, head)[:, None]
            coupling = operand(corrections.couplings, at, head, tl.arange(0, SIZE))
            residual = load(corrections.targets, at, head, columns)
            residual -= dot(operand(corrections.readers, at, head, channels), state, PRECISION)
            residual -= dot(tl.trans(coupling) if REVERSE else coupling, beta * residual, PRECISION)
            if residuals is not None:
                store(residuals, at, head, columns, residual)
        if fades is not None:
            state *= load_vector(fades, here, head)[:, None]
        if corrections is not None:
            key = operand(corrections.writers, at, head, channels)
            state += dot(tl.trans(key), beta * residual, PRECISION)
        if writes is not None:
            for member in range(GROUP):
                writer = head * GROUP + member
                value = operand(writes.v, at, writer, columns)
                if writes.extra is not ABSENT:
                    extra = load_vector(writes.extra, at, writer)[:, None]
                    value = tl.where(columns[None, :] == writes.v.width, extra, value)
                state += dot(tl.trans(operand(writes.k, at, writer, channels)), value, PRECISION)
    store(ends, span(row, channel, ends.length, E), head, columns, state)


@triton.jit
def read(
    readers, states, weights, values, output, denominators, sequences, scale, eps,
    REVERSE: tl.constexpr, GROUP: tl.constexpr,
    E: tl.constexpr, D: tl.constexpr, SIZE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """What each query (or in REVERSE, each key) gets from the state and from its own chunk.

    `states` has a row per chunk, or without `weights` per sequence; None leaves the state out.
    One program per chunk, head of the output and tile of D columns.
    """
    rest, column_tile = split(program(), (output.width + D - 1) // D)
    chunk, head = split(rest, output.heads)
    key_head = head if REVERSE else head // GROUP
    sequence, _, at = find_chunk(sequences, chunk, SIZE)
    columns, tokens = column_tile.to(tl.int32) * D + tl.arange(0, D), tl.arange(0, SIZE)
    y = tl.full((SIZE, D), 0, tl.float32)
    total = tl.full((SIZE,), 0, tl.float32)
    if states is not None:
        for channel in range(0, readers.width, E):
            here = span(sequence if weights is None else chunk, channel, readers.width, E)
            reader = operand(readers, at, head, channel + tl.arange(0, E))
            y += dot(reader, operand(states, here, key_head, columns), PRECISION)
            if denominators is not None:
                total += tl.sum(reader * load_vector(states, here, key_head, output.width), 1)
    if weights is not None and REVERSE:
        for member in range(GROUP):
            writer = head * GROUP + member
            local = tl.trans(operand(weights, at, writer, tokens))
            y += dot(local, operand(values, at, writer, columns), PRECISION)
    elif weights is not None:
        local = operand(weights, at, head, tokens)
        y += dot(local, operand(values, at, key_head, columns), PRECISION)
        total += tl.sum(local.to(tl.float32), 1)
    finish(y, total, output, denominators, at, head, columns, column_tile, scale, eps)


@triton.jit
def finish(y, total, output, denominators, at, head, columns, column_tile, scale, eps):
    """Scales, normalises and stores a tile of the output."""
    y *= scale
    if denominators is not None:
        total = total * scale + eps
        y /= tl.where(total == 0, 1.0, total)[:, None]
        if column_tile == 0:
            store_vector(denominators, at, head, total)
    store(output, at, head, columns, y)
