"""The calls of csrc/dense."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._support.autocast import without_autocast
from ..._support.torch_internals.tensors import onednn_linear
from ..calls import Activate, Linear, Norm
from . import _library

FEW_ROWS = 32
_NARROWEST = 32  # With fewer inputs or outputs, tiles are mostly empty.
_WORTH_PANELS = 1 << 21  # Multiplications. Below this, the call costs more than it saves.
_WORTH_ONEDNN = 1 << 24  # Likewise.
_ROWS_PER_SUM, _MOST_SUMS = 64, 256  # For the gradients of a norm's weight and bias.


def torch_is_tuned(dtype: torch.dtype) -> bool:
    """Whether torch brings a library for products in this dtype that was made for this processor.

    That holds on Arm and on Intel's, in half precision if they have instructions for it.
    """
    build = _library.active()
    if build.name == "baseline":
        return True
    return _library.is_intel() and (dtype is torch.float32 or build.has_pair_dots)


def _route(x: Tensor, weight: Tensor) -> str:
    """Who multiplies these fastest on this processor: "kernel", "onednn" or "torch"."""
    outputs, width = weight.shape
    rows, dtype = x.numel() // width, x.dtype
    if rows <= FEW_ROWS:
        return "kernel" if weight.stride(1) == 1 else "torch"
    build, work = _library.active(), rows * width * outputs
    if work < _WORTH_PANELS or min(outputs, width) < _NARROWEST:
        return "torch"
    # oneDNN would first have torch copy a transposed x, as in a weight's gradient.
    suits_onednn = dtype is torch.float32 and work >= _WORTH_ONEDNN and x.stride(-1) == 1
    if suits_onednn and build.name == "avx512" and _has_onednn():
        return "onednn"
    has_instructions = dtype is torch.bfloat16 and build.has_pair_dots
    return "torch" if has_instructions or torch_is_tuned(dtype) else "kernel"


def _has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def outruns_torch(x: Tensor, weight: Tensor) -> bool:
    """Whether `linear` has a faster way than torch's own for x Wᵀ."""
    return _route(x, weight) != "torch"


def _table(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.dim() == 2 else x.reshape(-1, x.shape[-1])


def linear(call: Linear) -> tuple[Tensor, ...]:
    x, weight, bias, activation = call
    route = _route(x, weight) if x.shape[-1] and len(weight) else "torch"
    if route == "kernel":
        (y,) = call.empty_results()
        _library.active().run(
            "linear", x=_table(x), weight=weight, bias=bias, y=_table(y), activation=activation
        )
        return (y,)
    with without_autocast(x):
        # Detached, because autograd forbids changing a view in place that was made without it.
        y = (onednn_linear if route == "onednn" else functional.linear)(x, weight, bias).detach()
    if activation == "none":
        return (y.contiguous(),)
    return activate(Activate(y, None, None, activation, 0.0))


def linear_backward(call: Linear, results: object, *wanted: Any) -> list[Tensor]:
    return call.gradients(linear, *wanted)


def _run_activation(kernel: str, call: Activate, **tables: Tensor | None) -> None:
    _library.active().run(
        kernel,
        seed=0 if call.seed is None else int(call.seed),
        dropout=call.dropout,
        activation=call.activation,
        **{name: _table(x) for name, x in tables.items()},
    )


def activate(call: Activate) -> tuple[Tensor, ...]:
    (y,) = call.empty_results()
    _run_activation("activate", call, x=call.x, residual=call.addend, y=y)
    return (y,)


def activate_backward(
    call: Activate, results: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor]:
    found = call.x.new_empty(call.x.shape)
    _run_activation("activate_backward", call, x=call.x, y_gradient=gradients[0], x_gradient=found)
    return [found]


def norm(call: Norm) -> tuple[Tensor, ...]:
    (y,) = call.empty_results()
    tables = {"x": _table(call.x), "update": _table(call.update), "y": _table(y)}
    _library.active().run("norm", **call._asdict() | tables)
    return (y,)


def norm_backward(
    call: Norm, results: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor]:
    x, width = call.x, call.x.shape[-1]
    x_gradient, tasks = x.new_empty(x.shape), x.numel() // width // _ROWS_PER_SUM + 1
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
