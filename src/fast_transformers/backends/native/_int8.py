"""The calls of csrc/int8, and of the kernel that ends a step of generation."""

from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..._support import memory
from ..._support.torch_internals.modes import pass_recorder, without_function_modes
from ..._support.torch_internals.tracing import profiled
from .. import int8
from ..calls import Int8Linear
from . import _library
from ._dense import _table

_FEWEST_UNIT_ROWS = 16


def _multiply(call: Int8Linear, dots: str) -> Tensor:
    (y,) = call.empty_results()
    fields = {"x": _table(call.x), "weight": call.packed, "bias": call.bias, "y": _table(y)}
    _library.active().run(
        "int8_linear", **fields, addend=None, activation=call.activation, dots=dots
    )
    return y


def _multiply_back(call: Int8Linear, gradient: Tensor, dots: str | None = None) -> Tensor:
    found = memory.empty(gradient, call.x.shape, call.x.dtype)
    _library.active().run(
        "int8_linear_backward",
        y_gradient=_table(gradient),
        weight=call.packed,
        x_gradient=_table(found),
        fewest_steps=int8.GRADIENT_STEPS,
        dots=dots or best_dots(gradient.shape[:-1].numel()),
    )
    return found


@cache
def _unit_is_exact() -> bool:
    """AMX is used only once it has given this processor's own plain result, bit for bit."""
    with without_function_modes():
        x = torch.arange(40 * 192, dtype=torch.float32, device="cpu").view(40, 192).square().sin()
        call = Int8Linear(x, None, int8.pack(x.flip(1)), 40, "none")
        ways = _multiply, partial(_multiply_back, gradient=x[:, :40])
        return all(torch.equal(way(call, dots="unit"), way(call, dots="plain")) for way in ways)


def best_dots(rows: int) -> str:
    build = _library.active()
    if (
        (pass_recorder() or rows >= _FEWEST_UNIT_ROWS)
        and build.has_matrix_unit
        and _unit_is_exact()
    ):
        return "unit"
    return "fused" if build.has_byte_dots else "plain"


def int8_linear(call: Int8Linear) -> tuple[Tensor, ...]:
    return (_multiply(call, best_dots(prod(call.x.shape[:-1]))),)


def int8_linear_backward(call: Int8Linear, results: object, *wanted: Any) -> list[Tensor]:
    return call.gradients(_multiply_back, *wanted)


@profiled
def lookup(table: Tensor, tokens: Tensor, like: Tensor, width: int) -> Tensor:
    """(..., width) in the dtype of `like`. `table` is packed or floats, and holds every token."""
    y = memory.empty(like, (*tokens.shape, width))
    _library.active().run("lookup", table=table, tokens=tokens.reshape(-1), y=_table(y))
    return y


@profiled
def cache_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    y = x.new_empty(*x.shape[:3], x.shape[3] + int8.SCALE_ENTRIES[dtype], dtype=dtype)
    _library.active().run("round_rows", x=x, y=y)
    return y


@profiled
def sample(logits: Tensor, shares: Tensor | None, **options: Any) -> Tensor:
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    _library.active().run("sample", logits=logits, shares=shares, tokens=tokens, **options)
    return tokens
