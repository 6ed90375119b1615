# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Sequences cut into chunks. No chunk joins two sequences, and the host never reads a boundary.

Chunks are numbered throughout. Packed sequence s, which starts at position p, begins with chunk
p // SIZE + s. That leaves room for any lengths, at the price of up to one empty chunk a sequence.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ._launch import tiles
from ._rows import span


class Sequences(NamedTuple):
    boundaries: Tensor | None  # if packed
    packed: int  # how many are
    length: int


def sequences_of(x: Tensor, cu_seqlens: Tensor | None) -> Sequences:
    """The sequences along axis 1 of x."""
    if cu_seqlens is None:
        return Sequences(None, 0, x.shape[1])
    return Sequences(cu_seqlens.contiguous(), len(cu_seqlens) - 1, x.shape[1])


def count_chunks(x: Tensor, cu_seqlens: Tensor | None, size: int) -> int:
    batch, length = x.shape[:2]
    if cu_seqlens is None:
        return batch * tiles(length, size)
    return length // size + len(cu_seqlens) - 1


@triton.jit
def find_sequence(sequences, sequence, SIZE: tl.constexpr):
    """A sequence's sample, first chunk, start and stop."""
    zero = sequence * 0
    if sequences.boundaries is None:
        sample, start, stop = sequence, zero, zero + sequences.length
        first = sequence * ((stop + SIZE - 1) // SIZE)
    else:
        entry = sequences.boundaries + sequence
        sample, start, stop = zero, tl.load(entry), tl.load(entry + 1)
        first = start // SIZE + sequence
    return sample, first, start, stop


@triton.jit
def find_chunk(sequences, chunk, SIZE: tl.constexpr):
    """A chunk's sequence, first position and span."""
    if sequences.boundaries is None:
        sequence = chunk // ((tl.cast(sequences.length, tl.int64) + SIZE - 1) // SIZE)
    else:
        sequence = chunk * 0
        beyond = sequence + sequences.packed
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = find_sequence(sequences, middle, SIZE)[1] <= chunk
            sequence = tl.where(reached, middle, sequence)
            beyond = tl.where(reached, beyond, middle)
    sample, first, start, stop = find_sequence(sequences, sequence, SIZE)
    start += (chunk - first) * SIZE
    return sequence, start, span(sample, start, stop, SIZE)
