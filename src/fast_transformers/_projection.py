"""How layers call their Linears and norms.

Float32 inference on a CPU takes a faster route around stock modules. Anything that could notice
(a hook, a subclass, autograd, autocast, a compiler) gets the module's own call.
"""

from collections.abc import Callable

import torch
from torch import Tensor, float32, nn, strided
from torch.nn.functional import relu

from . import backends
from ._shortcuts import is_stock
from ._tracing import ordinary, unobserved
from .backends import native

_WORTH_FUSING = 1 << 15  # Entries.


def may_bypass(*tensors: Tensor | None) -> bool:
    """Whether a native inference kernel may take these tensors."""
    if not unobserved(*tensors):
        return False
    for x in tensors:
        if x is not None and (x.dtype is not float32 or x.layout is not strided or x.is_nested):
            return False
    return (
        not torch.is_autocast_enabled("cpu")
        and not torch._C._is_torch_function_mode_enabled()
        and backends.requested() in (backends.AUTOMATIC, "native")
        and not native.unavailable()
    )


def _fast_linear(linear: nn.Module, x: Tensor, rectify: bool) -> Tensor | None:
    parameters = linear._parameters
    if "weight" not in parameters or "bias" not in parameters:  # FSDP keeps them elsewhere.
        return None
    weight, bias = parameters["weight"], parameters["bias"]
    if weight is None or not may_bypass(x, weight, bias) or weight.dim() != 2:
        return None
    shape, (outputs, width) = x.shape, weight.shape
    if not (width and shape and shape[-1] == width and (bias is None or bias.shape == (outputs,))):
        return None
    if len(shape) == 2:
        return native.linear(x, weight, bias, rectify)
    y = native.linear(x.reshape(-1, width), weight, bias, rectify)
    return y if y is None else y.view(*shape[:-1], outputs)


def project(
    linear: nn.Module, x: Tensor, activation: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """activation(linear(x)). `linear` may be any module that a user put in a Linear's place."""
    rectify = activation is relu
    y = _fast_linear(linear, x, rectify) if is_stock(linear, nn.Linear) else None
    if y is None:
        y, rectify = linear(x), False
    return y if activation is None or rectify else activation(y)


def add_norm(norm: nn.Module, x: Tensor, update: Tensor) -> Tensor:
    """norm(x + update)."""
    # The kernel saves a pass over memory, which is worth its call only on many rows.
    if is_stock(norm, nn.LayerNorm) and ordinary(x) and x.numel() >= _WORTH_FUSING:
        weight, bias = norm._parameters.get("weight"), norm._parameters.get("bias")
        if weight is not None and bias is not None and may_bypass(x, update, weight, bias):
            shape, eps = x.shape, float(norm.eps)
            if update.shape == shape and weight.shape == bias.shape == shape[-1:]:
                rows = x.reshape(-1, shape[-1]), update.reshape(-1, shape[-1])
                return native.add_norm(*rows, weight, bias, eps).view(shape)
    y: Tensor = norm(x + update)
    return y
