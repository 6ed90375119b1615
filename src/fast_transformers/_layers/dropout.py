"""A block's dropout, in one pass with what comes before or after it.

On large CPU tensors the mask comes from a seed, which comes from torch's generator. It does not
depend on whether the neighbours can be fused, so a hook on a norm or a Linear changes no result.
"""

import torch
from torch import Tensor, nn

from .._operators import dense as kernels
from .._support.shortcuts import drop, is_plain_dropout
from .._support.torch_internals.backward import in_checkpoint
from .._support.torch_internals.modes import has_function_mode
from .._support.torch_internals.modules import has_global_hooks
from .._support.torch_internals.tensors import ordinary
from .._support.torch_internals.tracing import is_eager, needs_plain_torch
from ..backends import native
from .dense import (
    SMALLEST_TRAINED,
    Activation,
    activate,
    add_norm,
    kernel_name,
    may_bypass,
    norm_options,
    project,
)


def _is_dense(x: Tensor) -> bool:
    is_plain = type(x) is Tensor and x.is_cpu and x.layout is torch.strided and not x.is_nested
    return is_plain and x.dtype in kernels.DTYPES and x.dim() > 0 and x.numel() > 0


def _takes_over(dropout: nn.Module, x: Tensor) -> bool:
    """Whether the mask comes from a seed in a branch whose input or output is x."""
    if not (type(dropout) is nn.Dropout and dropout.training and 0 < dropout.p < 1):
        return False
    if not is_eager() or needs_plain_torch() or not _is_dense(x) or x.numel() < SMALLEST_TRAINED:
        return False
    if dropout.inplace or not is_plain_dropout(dropout) or native.unavailable():
        return False
    # A checkpoint must draw the same mask when it runs again, whoever is watching by then.
    return in_checkpoint() or (ordinary(x) and not has_function_mode() and not has_global_hooks())


def _draw(dropout: nn.Module) -> kernels.Dropout:
    seed = torch.randint(2**31 - 1, (), dtype=torch.int32, device="cpu")
    return kernels.Dropout(float(dropout.p), seed)  # type: ignore[arg-type]


def project_dropped(
    linear: nn.Module, x: Tensor, activation: Activation, dropout: nn.Module
) -> Tensor:
    """dropout(activation(linear(x)))."""
    if not _takes_over(dropout, x):
        return drop(dropout, project(linear, x, activation))
    y = project(linear, x)
    name = kernel_name(activation, y.shape[-1]) if may_bypass(y) else None
    if name is None:
        y, name = activate(activation, y), "none"
    return kernels.activate(y, None, name, _draw(dropout)) if _is_dense(y) else drop(dropout, y)


def add_dropped(norm: nn.Module | None, x: Tensor, update: Tensor, dropout: nn.Module) -> Tensor:
    """norm(x + dropout(update)), or that sum alone."""
    if not _takes_over(dropout, update):
        update = drop(dropout, update)
        return x + update if norm is None else add_norm(norm, x, update)
    mask = _draw(dropout)
    if norm is not None and (options := norm_options(norm, x, update)):
        return kernels.norm(x, update, *options, mask)
    if _is_dense(x) and x.dtype is update.dtype and x.shape == update.shape:
        total = kernels.activate(update, x, "none", mask)
    else:
        total = x + kernels.activate(update, None, "none", mask)
    return total if norm is None else norm(total)
