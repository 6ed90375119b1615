"""The calls of csrc/dense."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..._support import memory
from ..._support.torch_internals.modes import step_recorder
from ..calls import Activate, Gate, Linear, Norm
from . import _library

_FEW_ROWS, _FEW_ROWS_BY_COLUMNS = 32, 6
_NARROWEST = 8  # With fewer inputs, outputs or rows, tiles are mostly empty.
_WORTH_PANELS = 1 << 21  # Multiplications. Below this, the call costs more than it saves.
_ROWS_PER_SUM, _MOST_SUMS = 64, 256  # For the gradients of a norm's weight and bias.


def torch_is_tuned(dtype: torch.dtype) -> bool:
    """Whether torch brings a library for products in this dtype that was made for this processor.

    That holds on Arm and on Intel's, in half precision if they have instructions for it.
    """
    build = _library.active()
    if build.name == "baseline":
        return True
    return _library.is_intel() and (dtype is torch.float32 or build.has_pair_dots)


def outruns_torch(x: Tensor, weight: Tensor) -> bool:
    """Whether our kernel is the fastest way to x Wᵀ on this processor."""
    if (recorder := step_recorder()) and recorder.records_module:
        return True  # torch's product would leave all the module's work to Python.
    outputs, width = weight.shape
    rows, dtype = x.numel() // width, x.dtype
    if rows <= _FEW_ROWS and weight.stride(1) == 1:
        return True
    if rows <= _FEW_ROWS_BY_COLUMNS and weight.stride(0) == 1:
        return True
    if lacks_instructions(dtype):
        return True
    if rows * width * outputs < _WORTH_PANELS or min(outputs, width, rows) < _NARROWEST:
        return False
    return not torch_wins(dtype)


def torch_wins(dtype: torch.dtype) -> bool:
    """Whether torch is the faster at large products."""
    return torch_is_tuned(dtype) or (dtype is torch.bfloat16 and _library.active().has_pair_dots)


def lacks_instructions(dtype: torch.dtype) -> bool:
    """Whether torch has only its plainest loops for products in this dtype, at any size."""
    build = _library.active()
    return dtype is not torch.float32 and build.name != "baseline" and not build.has_pair_dots


def _table(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.dim() == 2 else x.reshape(-1, x.shape[-1])


def linear(call: Linear) -> tuple[Tensor, ...]:
    x, weight, bias, addend, activation = call
    if x.shape[-1] and len(weight) and outruns_torch(x, weight):
        (y,) = call.empty_results()
        tables = {"x": _table(x), "addend": _table(addend), "y": _table(y)}
        _library.active().run("linear", **tables, weight=weight, bias=bias, activation=activation)
        return (y,)
    (y,) = call._replace(activation="none").empty_results()
    rows, table = x.flatten(0, -2) if x.dim() > 1 else x[None], y.view(-1, len(weight))
    with torch.no_grad():
        if bias is None:
            torch.mm(rows, weight.t(), out=table)
        else:
            torch.addmm(bias, rows, weight.t(), out=table)
        if activation != "none":
            (y,) = activate(Activate(y, None, None, activation, 0.0))
        return (y if addend is None else y.add_(addend),)


def add_product(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """y += x Wᵀ, for a contiguous y."""
    rows, table = (z.reshape(-1, z.shape[-1]) for z in (x, y))
    if outruns_torch(x, weight):
        tables = {"x": rows, "addend": table, "y": table}
        _library.active().run("linear", **tables, weight=weight, bias=None, activation="none")
    else:
        with torch.no_grad():
            table.addmm_(rows, weight.t())
    return y


def linear_backward(call: Linear, results: object, *wanted: Any) -> list[Tensor]:
    return call.gradients(linear, *wanted)


def _run_activation(kernel: str, call: Activate | Gate, **tables: Tensor | None) -> None:
    seed, dropout = (call.seed, call.dropout) if isinstance(call, Activate) else (None, 0.0)
    _library.active().run(
        kernel,
        seed=0 if seed is None else int(seed),
        dropout=dropout,
        activation=call.activation,
        **{name: _table(x) for name, x in tables.items()},
    )


def activate(call: Activate) -> tuple[Tensor, ...]:
    (y,) = call.empty_results()
    _run_activation("activate", call, x=call.x, value=None, residual=call.addend, y=y)
    return (y,)


def activate_backward(
    call: Activate, results: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor]:
    found = memory.empty(call.x, call.x.shape)
    tables = {"y_gradient": gradients[0], "x_gradient": found, "value_gradient": None}
    _run_activation("activate_backward", call, x=call.x, value=None, **tables)
    return [found]


def gate(call: Gate) -> tuple[Tensor, ...]:
    (y,) = call.empty_results()
    _run_activation("activate", call, x=call.x, value=call.value, residual=None, y=y)
    return (y,)


def gate_backward(
    call: Gate, results: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor]:
    found = [memory.empty(x, x.shape) for x in (call.x, call.value)]
    tables = {"y_gradient": gradients[0], "x_gradient": found[0], "value_gradient": found[1]}
    _run_activation("activate_backward", call, x=call.x, value=call.value, **tables)
    return list(compress(found, needed))


def norm(call: Norm) -> tuple[Tensor, ...]:
    (y,) = call.empty_results()
    tables = {"x": _table(call.x), "update": _table(call.update), "y": _table(y)}
    _library.active().run("norm", **call._asdict() | tables)
    return (y,)


def norm_backward(
    call: Norm, results: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor]:
    x, width = call.x, call.x.shape[-1]
    x_gradient, tasks = memory.empty(x, x.shape), x.numel() // width // _ROWS_PER_SUM + 1
    sums = x.new_empty((2, min(tasks, _MOST_SUMS), width), dtype=torch.float32)
    _library.active().run(
        "norm_backward",
        x=_table(x),
        weight=call.weight,
        y_gradient=_table(gradients[0]),
        x_gradient=_table(x_gradient),
        weight_gradients=sums[0],
        bias_gradients=sums[1],
        eps=call.eps,
        centred=call.centred,
    )
    found = zip((x_gradient, sums[0].sum(0), sums[1].sum(0)), call, strict=False)
    return [gradient.to(like.dtype) for gradient, like in compress(found, needed)]  # type: ignore[union-attr]
