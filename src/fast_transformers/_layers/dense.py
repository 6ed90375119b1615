"""How layers call their Linears, activations and norms.

On a CPU, kernels do the work of stock modules. Anything that could notice (a hook, a patch,
autocast, a compiler, a checkpoint) gets the module's own call.
"""

from collections.abc import Callable
from inspect import isbuiltin

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import has_torch_function_variadic

from .._operators import dense as kernels
from .._support.shortcuts import is_stock, is_stock_function, is_unmodified
from .._support.torch_internals.backward import in_checkpoint
from .._support.torch_internals.tensors import ordinary, recorded
from .._support.torch_internals.tracing import is_eager
from ..backends import native, portable
from ..backends.portable import swiglu

Activation = Callable[[Tensor], Tensor]

# Below these sizes, torch is done before Python has reached a kernel.
_SMALLEST_PRODUCT = 1 << 16  # Entries of the larger factor.
_SMALLEST_TRAINED_PRODUCT = 1 << 24  # Multiplications.
SMALLEST_TRAINED = 1 << 15  # Entries of an activation's, a norm's or a dropout's input.

_RMS_EPS = torch.finfo(torch.float32).eps  # What RMSNorm takes for None, in half precision too.


def may_bypass(x: Tensor, *others: Tensor | None) -> bool:
    """Whether a kernel may take x (..., width) and these other tensors."""
    if not kernels.kernels_take(x, *others) or torch.is_autocast_enabled("cpu"):
        return False
    if not (x.dim() and x.shape[-1]):
        return False
    # A checkpoint must save the same tensors when it runs again, whoever is watching by then.
    return not recorded(x, *others) or (x.numel() >= SMALLEST_TRAINED and not in_checkpoint())


def _has_faster_product(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    if weight is None or not may_bypass(x, weight, bias) or weight.dim() != 2:
        return False
    outputs, width = weight.shape
    if not outputs or x.shape[-1] != width or (bias is not None and bias.shape != (outputs,)):
        return False
    if recorded(x, weight, bias) and x.numel() * outputs < _SMALLEST_TRAINED_PRODUCT:
        return False
    return native.outruns_torch(x, weight)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch.nn.functional.linear, by a faster route where there is one."""
    if (
        is_eager()
        # Whoever overrides torch's functions here may be recording a step, which needs the kernel.
        and (_may_gain(x, weight) or has_torch_function_variadic(x, weight))
        and _has_faster_product(x, weight, bias)
        and is_stock_function(functional.linear, "linear")
    ):
        return kernels.linear(x, weight, bias)
    return functional.linear(x, weight, bias)


def _may_gain(x: Tensor, weight: Tensor) -> bool:
    """A quick first test, since a foreign model pays for it in every Linear."""
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor) and x.is_cpu):
        return False
    if weight.numel() < _SMALLEST_PRODUCT and x.numel() < _SMALLEST_PRODUCT:
        return False
    return not native.unavailable() and not native.torch_is_tuned(x.dtype)


def kernel_name(activation: Activation | None, width: int) -> str | None:
    """What the kernels call this activation of rows so wide, if they may do its work."""
    if activation is None:
        return "none"
    if activation is swiglu:
        return "swiglu" if width % 2 == 0 and is_stock_function(functional.silu, "silu") else None
    name = getattr(activation, "__name__", None)
    if name == "sigmoid":
        return name if activation is torch.sigmoid and isbuiltin(activation) else None
    is_known = name in ("relu", "gelu", "silu") and is_stock_function(activation, name)
    return name if is_known else None


def activate(activation: Activation | None, x: Tensor) -> Tensor:
    """activation(x)."""
    if activation is None:
        return x
    # The others are one pass over memory in torch too.
    if activation is swiglu and may_bypass(x) and kernel_name(swiglu, x.shape[-1]):
        return kernels.activate(x, None, "swiglu", None)
    return activation(x)


def project(linear: nn.Module, x: Tensor, activation: Activation | None = None) -> Tensor:
    """activation(linear(x)). `linear` may be any module that a user put in a Linear's place."""
    if ordinary(x) and is_stock(linear, nn.Linear):
        weight, bias = linear.weight, linear.bias
        if _has_faster_product(x, weight, bias):
            name = kernel_name(activation, weight.shape[0])
            if name and not recorded(x, weight, bias):
                return kernels.linear(x, weight, bias, name)
            return activate(activation, kernels.linear(x, weight, bias))
    return activate(activation, linear(x))


def norm_options(
    norm: nn.Module, x: Tensor, update: Tensor | None
) -> tuple[Tensor | None, Tensor | None, float, bool] | None:
    """The weight, bias, eps and centring with which a kernel may compute norm(x + update)."""
    if not ordinary(x):
        return None
    if is_stock(norm, nn.LayerNorm):
        bias, eps, centred = norm.bias, norm.eps, True
    elif is_stock(norm, nn.RMSNorm):
        bias, eps, centred = None, _RMS_EPS if norm.eps is None else norm.eps, False
    else:
        return None
    weight = norm.weight
    if not may_bypass(x, update, weight, bias) or (update is not None and update.shape != x.shape):
        return None
    shapes = [norm.normalized_shape, *(p.shape for p in (weight, bias) if p is not None)]
    return (
        (weight, bias, float(eps), centred) if shapes.count(x.shape[-1:]) == len(shapes) else None
    )


def normalize(norm: nn.Module, x: Tensor) -> Tensor:
    """norm(x). `norm` may be any module."""
    options = norm_options(norm, x, None)
    return kernels.norm(x, None, *options, None) if options else _call_norm(norm, x)


def add_norm(norm: nn.Module, x: Tensor, update: Tensor) -> Tensor:
    """norm(x + update)."""
    options = norm_options(norm, x, update) if isinstance(update, Tensor) else None
    return kernels.norm(x, update, *options, None) if options else _call_norm(norm, x + update)


def _call_norm(norm: nn.Module, x: Tensor) -> Tensor:
    """norm(x), in a form that a selective checkpoint can keep."""
    if type(norm) is nn.RMSNorm and is_eager() and x.is_cpu and in_checkpoint():
        fits = norm.normalized_shape == x.shape[-1:] and norm.eps is not None
        if fits and is_unmodified(norm):
            return portable.norm(x, norm.weight, None, norm.eps or 0.0, centred=False)
    called: Tensor = norm(x)
    return called
