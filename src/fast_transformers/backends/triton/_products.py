# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Products, all summed in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._launch import launch, program, split, tile_for
from ._rows import Rows, cut, find_chunk, load, rows, store_column


def precision_for(dtype: torch.dtype) -> str:
    """What `dot` rounds its operands to."""
    if dtype == torch.float32:
        return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    return "bf16" if dtype == torch.bfloat16 else "fp16"


@triton.jit
def _nearest_tf32(x):
    """Tensor cores would cut the low 13 bits off, and that bias adds up along a chain of dots."""
    rounded = (x.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def dot(a, b, PRECISION: tl.constexpr):
    """The matrix product of two float32 tiles."""
    if PRECISION == "bf16":
        product = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16))
    elif PRECISION == "fp16":
        product = tl.dot(a.to(tl.float16), b.to(tl.float16))
    elif PRECISION == "tf32":
        product = tl.dot(_nearest_tf32(a), _nearest_tf32(b), input_precision="tf32")
    else:
        product = tl.dot(a, b, input_precision="ieee")
    return product


@triton.jit
def _row_dots(a, b, result, chunks, WIDTH: tl.constexpr):
    chunk, head = split(program(), a.heads)
    _, _, at = find_chunk(chunks, chunk)
    columns = tl.arange(0, WIDTH)
    products = load(a, at, head, columns) * load(b, at, head, columns)
    store_column(result, at, head, tl.sum(products, 1)[:, None])


def row_dots(a: Rows, b: Rows) -> Tensor:
    """Float32 (N,L,H): the dot product of each row of a with the same row of b."""
    result = a.data.new_empty(a.data.shape[:3], dtype=torch.float32)
    chunks, count = cut(result, None, 16)
    arguments = {"a": a, "b": b, "result": rows(result), "chunks": chunks}
    launch(_row_dots, result.device, count * a.heads, **arguments, WIDTH=tile_for(a.data.shape[3]))
    return result
