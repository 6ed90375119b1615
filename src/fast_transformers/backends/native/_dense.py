"""The layers around attention, for tensors (..., width) of one dtype whose shapes match.

A dropout is its rate and an int32 seed, from which a backward pass draws the same mask again.
"""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from ..._support.torch_internals.tensors import onednn_linear
from ..._support.torch_internals.tracing import profiled
from . import _library

FEW_ROWS = 32
_NARROWEST = 32  # With fewer inputs or outputs, tiles are mostly empty.
_WORTH_PANELS = 1 << 21  # Multiplications. Below this, the call costs more than it saves.
_WORTH_ONEDNN = 1 << 24  # Likewise.
_ROWS_PER_SUM, _MOST_SUMS = 64, 256  # For the gradients of a norm's weight and bias.

_Dropout = tuple[float, Tensor] | None
_Route = Literal["kernel", "onednn", "torch"]


def torch_is_tuned(dtype: torch.dtype) -> bool:
    """Whether torch brings a library for products in this dtype that was made for this processor.

    That holds on Arm and on Intel's, in half precision if they have instructions for it.
    """
    build = _library.active()
    if build.name == "baseline":
        return True
    return _library.is_intel() and (dtype is torch.float32 or build.has_pair_dots)


def _route(x: Tensor, weight: Tensor) -> _Route:
    """Who multiplies these fastest on this processor."""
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


def _empty_activated(x: Tensor, width: int, activation: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], width // 2 if activation == "swiglu" else width))


def _run_rowwise(kernel: str, dropout: _Dropout, **fields: Any) -> None:
    rate, seed = dropout or (0.0, 0)
    _library.active().run(kernel, dropout=rate, seed=int(seed), **fields)


@profiled
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none"
) -> Tensor:
    """activation(x Wᵀ + bias). x and W may have any strides."""
    route = _route(x, weight)
    if route == "kernel":
        y = _empty_activated(x, weight.shape[0], activation)
        _library.active().run(
            "linear", x=_table(x), weight=weight, bias=bias, y=_table(y), activation=activation
        )
        return y
    # Detached, because autograd forbids changing a view in place that was made without it.
    y = (onednn_linear if route == "onednn" else functional.linear)(x, weight, bias).detach()
    if activation == "relu":  # oneDNN's own would turn NaN into 0.
        return y.relu_()
    return y if activation == "none" else activate(y, None, activation, None)


@profiled
def activate(x: Tensor, residual: Tensor | None, activation: str, dropout: _Dropout) -> Tensor:
    """residual + dropout(activation(x))."""
    y = _empty_activated(x, x.shape[-1], activation)
    tables = {"x": _table(x), "residual": _table(residual), "y": _table(y)}
    _run_rowwise("activate", dropout, activation=activation, **tables)
    return y


@profiled
def activate_backward(x: Tensor, gradient: Tensor, activation: str, dropout: _Dropout) -> Tensor:
    """The gradient of x, given that of `activate`."""
    x_gradient = x.new_empty(x.shape)
    tables = {"x": _table(x), "y_gradient": _table(gradient), "x_gradient": _table(x_gradient)}
    _run_rowwise("activate_backward", dropout, activation=activation, **tables)
    return x_gradient


@profiled
def norm(
    x: Tensor,
    update: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    dropout: _Dropout,
    total: Tensor | None = None,
) -> Tensor:
    """LayerNorm if `centred`, else RMSNorm, of x + dropout(update). `total` receives that sum."""
    y = x.new_empty(x.shape)
    tables = {"x": _table(x), "update": _table(update), "total": _table(total), "y": _table(y)}
    _run_rowwise("norm", dropout, weight=weight, bias=bias, eps=eps, centred=centred, **tables)
    return y


@profiled
def norm_backward(
    total: Tensor,
    weight: Tensor | None,
    gradient: Tensor,
    eps: float,
    centred: bool,
    dropout: _Dropout,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, update, weight and bias, given that of `norm`."""
    x_gradient, width = total.new_empty(total.shape), total.shape[-1]
    update_gradient = total.new_empty(total.shape) if dropout else None
    tasks = min(total.numel() // width // _ROWS_PER_SUM + 1, _MOST_SUMS)
    sums = total.new_empty((2, tasks, width), dtype=torch.float32)
    _run_rowwise(
        "norm_backward",
        dropout,
        total=_table(total),
        weight=weight,
        y_gradient=_table(gradient),
        x_gradient=_table(x_gradient),
        update_gradient=_table(update_gradient),
        weight_gradients=sums[0],
        bias_gradients=sums[1],
        eps=eps,
        centred=centred,
    )
    weight_gradient, bias_gradient = (part.sum(0).to(total.dtype) for part in sums)
    if update_gradient is None:
        update_gradient = x_gradient
    return x_gradient, update_gradient, weight_gradient, bias_gradient
