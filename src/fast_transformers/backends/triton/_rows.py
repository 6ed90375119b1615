# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""How kernels see tensors. Every access to a tensor is a masked `load` or `store`.

A span is the triple (sample, positions, which of them exist). Offsets are always int64.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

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
    gain: Any  # ABSENT, or contiguous (samples, length, heads): multiplies loads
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


def state_rows(states: Tensor) -> Rows:
    """States (..., G, E, columns), whose positions are the channels."""
    return rows(states.flatten(0, -4).transpose(1, 2))


@triton.jit
def span(sample, start, stop, SIZE: tl.constexpr):
    steps, count = tl.arange(0, SIZE), tl.minimum(stop - start, SIZE).to(tl.int32)
    return tl.cast(sample, tl.int64), steps.to(tl.int64) + start, steps < count


@triton.jit
def is_real(x, at):
    """Which positions of a span exist and are not padding."""
    sample, positions, real = at
    if x.real is not ABSENT:
        real = real & (tl.load(x.real + sample * x.length + positions, mask=real, other=0) != 0)
    return real


@triton.jit
def _starts(x, at, head):
    """A pointer to each row of a span."""
    sample, positions, _ = at
    origin = x.data + sample * x.sample_stride + tl.cast(head, tl.int64) * x.head_stride
    return origin + positions * x.position_stride


@triton.jit
def _gains(x, at, head, real):
    sample, positions, _ = at
    pointers = x.gain + (sample * x.length + positions) * x.heads + head
    return tl.load(pointers, mask=real, other=0.0)[:, None]


@triton.jit
def operand(x, at, head, columns):
    """A tile (positions, columns), with 0 for whatever is padding or out of bounds.

    Unless something is fused into it, it keeps its dtype, and reaches a product by way of shared
    memory alone.
    """
    real = is_real(x, at)
    inside = real[:, None] & (columns < x.width)[None, :]
    tile = tl.load(_starts(x, at, head)[:, None] + columns[None, :], mask=inside, other=0.0)
    if x.elu:
        tile = tile.to(tl.float32)
        tile = tl.where(inside, tl.where(tile > 0, tile + 1, tl.exp(tile)), 0.0)
    if x.gain is not ABSENT:
        tile = tile.to(tl.float32) * _gains(x, at, head, real)
    return tile


@triton.jit
def load(x, at, head, columns):
    """The same in float32."""
    return operand(x, at, head, columns).to(tl.float32)


@triton.jit
def load_vector(x, at, head, COLUMN: tl.constexpr = 0):
    """One column, (positions,), of rows that have neither elu nor gain."""
    return tl.load(_starts(x, at, head) + COLUMN, mask=is_real(x, at), other=0.0).to(tl.float32)


@triton.jit
def store(x, at, head, columns, tile):
    if x.real is not ABSENT:
        tile = tl.where(is_real(x, at)[:, None], tile, 0.0)
    inside = at[2][:, None] & (columns < x.width)[None, :]
    pointers = _starts(x, at, head)[:, None] + columns[None, :]
    tl.store(pointers, tile.to(x.data.dtype.element_ty), mask=inside)


@triton.jit
def store_vector(x, at, head, vector, column=0):
    if x.real is not ABSENT:
        vector = tl.where(is_real(x, at), vector, 0.0)
    tl.store(_starts(x, at, head) + column, vector.to(x.data.dtype.element_ty), mask=at[2])
