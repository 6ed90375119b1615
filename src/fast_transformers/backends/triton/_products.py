# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Products, all summed in float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import _launch
from ._chunks import count_chunks, find_chunk, sequences_of
from ._configs import UNTUNED
from ._launch import program, split, tile_for
from ._rows import Rows, load, rows, store, store_vector

_ROWS = 16  # for one program of the kernels that work row by row


def precision_for(dtype: torch.dtype) -> str:
    """What `dot` rounds its operands to."""
    if dtype == torch.float32:
        return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    return "bf16" if dtype == torch.bfloat16 else "fp16"


@triton.jit
def _nearest_tf32(x):
    """Tensor cores would cut the low 13 bits off, and that bias adds up along a chain of dots."""
    x = x.to(tl.float32)
    rounded = (x.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def dot(a, b, PRECISION: tl.constexpr):
    """The matrix product of two tiles."""
    if PRECISION == "bf16":
        product = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16))
    elif PRECISION == "fp16":
        product = tl.dot(a.to(tl.float16), b.to(tl.float16))
    elif PRECISION == "tf32":
        product = tl.dot(_nearest_tf32(a), _nearest_tf32(b), input_precision="tf32")
    else:  # "ieee", or "tf32x3": nearly as many digits from three products on tensor cores.
        product = tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision=PRECISION)
    return product


def by_rows(kernel: Any, x: Rows, **arguments: Any) -> None:
    """Launches a kernel that takes SIZE whole rows of x at a time."""
    programs = count_chunks(x.data, None, _ROWS) * x.heads
    arguments |= {"SIZE": _ROWS, "WIDTH": tile_for(x.data.shape[3])}
    sequences = sequences_of(x.data, None)
    _launch.launch(
        kernel, x.data.device, lambda _: programs, UNTUNED, x=x, sequences=sequences, **arguments
    )


@triton.jit
def _row_dots(x, y, result, sequences, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    chunk, head = split(program(), x.heads)
    at, columns = find_chunk(sequences, chunk, SIZE)[2], tl.arange(0, WIDTH)
    products = load(x, at, head, columns) * load(y, at, head, columns)
    store_vector(result, at, head, tl.sum(products, 1))


def row_dots(x: Rows, y: Rows) -> Tensor:
    """Float32 (N,L,H): the dot product of each row of x with the same row of y."""
    result = x.data.new_empty(x.data.shape[:3], dtype=torch.float32)
    by_rows(_row_dots, x, y=y, result=rows(result))
    return result


@triton.jit
def _rejections(x, y, result, sequences, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    chunk, head = split(program(), x.heads)
    at, columns = find_chunk(sequences, chunk, SIZE)[2], tl.arange(0, WIDTH)
    row, unit = load(x, at, head, columns), load(y, at, head, columns)
    store(result, at, head, columns, row - tl.sum(row * unit, 1)[:, None] * unit)


def rejections(x: Rows, y: Rows) -> Tensor:
    """x − (x·y) y for each row, in the dtype of y."""
    result = y.data.new_empty(y.data.shape)
    by_rows(_rejections, x, y=y, result=rows(result))
    return result
