# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""How kernels see tensors and sequences. Every access to a tensor is a masked `load` or `store`.

A span is the triple (sample, positions, which of them exist). Offsets are always int64.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..calls import sequences

# A field that is left out. Triton cannot evaluate `x is None` for a tuple x that holds a None.
ABSENT = tl.constexpr(False)


class Rows(NamedTuple):
    """A tensor (samples, length, heads, width) as a kernel argument, with what to fuse into it."""

    data: Tensor
    sample_stride: int
    position_stride: int
    head_stride: int
    length: int
    heads: int
    width: Any  # constexpr
    elu: Any  # constexpr: a load gives elu(x) + 1
    gain: Any  # ABSENT, or contiguous (samples, length, heads): multiplies loads and stores
    real: Any  # ABSENT, or contiguous bytes (samples, length): the other rows count as 0


def rows(
    x: Tensor, *, real: Tensor | None = None, gain: Tensor | None = None, elu: bool = False
) -> Rows:
    """Describes x, or a copy if its last axis is strided. A 3-D tensor has width 1."""
    x = x.unsqueeze(3) if x.dim() == 3 else x
    x = x if x.stride(3) == 1 or x.shape[3] == 1 else x.contiguous()
    _, length, heads, width = x.shape
    gain = ABSENT if gain is None else gain.contiguous()
    real = ABSENT if real is None else real.contiguous().view(torch.uint8)
    constants = tl.constexpr(width), tl.constexpr(elu)
    return Rows(x, x.stride(0), x.stride(1), x.stride(2), length, heads, *constants, gain, real)


class Chunks(NamedTuple):
    """Sequences cut into chunks, which are numbered throughout. No chunk joins two sequences."""

    by_chunk: Tensor | None  # if packed: each chunk's sequence and first position
    by_sequence: Tensor | None  # if packed: each sequence's first chunk, start and stop
    length: int
    size: Any  # constexpr


def cut(x: Tensor, cu_seqlens: Tensor | None, size: int) -> tuple[Chunks, int]:
    """The chunks along axis 1 of x, and their number."""
    batch, length = x.shape[:2]
    if cu_seqlens is None:
        return Chunks(None, None, length, tl.constexpr(size)), batch * -(-length // size)
    by_chunk: list[tuple[int, int]] = []
    by_sequence = []
    for sequence, (start, stop) in enumerate(sequences(cu_seqlens, length)):
        by_sequence.append((len(by_chunk), start, stop))
        by_chunk += [(sequence, position) for position in range(start, stop, size)]
    tables = cu_seqlens.new_tensor(by_chunk), cu_seqlens.new_tensor(by_sequence)
    return Chunks(*tables, length, tl.constexpr(size)), len(by_chunk)


@triton.jit
def find_sequence(chunks, sequence):
    """A sequence's sample, first chunk, start and stop."""
    zero = sequence * 0
    if chunks.by_sequence is None:
        sample, start, stop = sequence, zero, zero + chunks.length
        first = sequence * ((stop + chunks.size - 1) // chunks.size)
    else:
        entry = chunks.by_sequence + 3 * sequence
        sample, first, start, stop = zero, tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    return sample, first, start, stop


@triton.jit
def find_chunk(chunks, chunk):
    """A chunk's sequence, first position and span."""
    if chunks.by_chunk is None:
        count = (tl.cast(chunks.length, tl.int64) + chunks.size - 1) // chunks.size
        sequence, start = chunk // count, chunk % count * chunks.size
    else:
        sequence = tl.load(chunks.by_chunk + 2 * chunk)
        start = tl.load(chunks.by_chunk + 2 * chunk + 1)
    sample, _, _, stop = find_sequence(chunks, sequence)
    return sequence, start, span(sample, start, stop, chunks.size)


@triton.jit
def span(sample, start, stop, SIZE: tl.constexpr):
    positions = tl.arange(0, SIZE).to(tl.int64) + start
    return tl.cast(sample, tl.int64), positions, positions < stop


@triton.jit
def is_real(x, at):
    """Which positions of a span exist and are not padding."""
    sample, positions, real = at
    if x.real is not ABSENT:
        real = real & (tl.load(x.real + sample * x.length + positions, mask=real, other=0) != 0)
    return real


@triton.jit
def _pointers(x, at, head, columns):
    sample, positions, _ = at
    origin = x.data + sample * x.sample_stride + tl.cast(head, tl.int64) * x.head_stride
    return origin + positions[:, None] * x.position_stride + columns[None, :]


@triton.jit
def _gains(x, at, head, real):
    sample, positions, _ = at
    pointers = x.gain + (sample * x.length + positions) * x.heads + head
    return tl.load(pointers, mask=real, other=0.0)[:, None]


@triton.jit
def load(x, at, head, columns):
    """A float32 tile (positions, columns), with 0 for whatever is padding or out of bounds."""
    real = is_real(x, at)
    inside = real[:, None] & (columns < x.width)[None, :]
    tile = tl.load(_pointers(x, at, head, columns), mask=inside, other=0.0).to(tl.float32)
    if x.elu:
        tile = tl.where(inside, tl.where(tile > 0, tile + 1, tl.exp(tile)), 0.0)
    if x.gain is not ABSENT:
        tile *= _gains(x, at, head, real)
    return tile


@triton.jit
def load_column(x, at, head, COLUMN: tl.constexpr = 0):
    """A tile (positions, 1)."""
    return load(x, at, head, tl.arange(0, 1) + COLUMN)


@triton.jit
def store(x, at, head, columns, tile):
    real = is_real(x, at)
    if x.gain is not ABSENT:
        tile *= _gains(x, at, head, real)
    if x.real is not ABSENT:
        tile = tl.where(real[:, None], tile, 0.0)
    inside = at[2][:, None] & (columns < x.width)[None, :]
    tl.store(_pointers(x, at, head, columns), tile.to(x.data.dtype.element_ty), mask=inside)


@triton.jit
def store_column(x, at, head, tile):
    store(x, at, head, tl.arange(0, 1), tile)
