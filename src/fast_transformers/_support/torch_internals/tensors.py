"""What a tensor is beside its values. A kernel may see its pointer only if it is nothing else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._python_dispatch import (
    is_in_torch_dispatch_mode,
)

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def ordinary(*tensors: Tensor | None) -> bool:
    """True for CPU tensors that are just their memory, and that no compiler or tracer follows."""
    if (
        is_compiling()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or is_in_torch_dispatch_mode()
        or _is_tracing()
    ):
        return False
    for x in tensors:
        if x is not None and (
            type(x) not in _PLAIN_TYPES or not x.is_cpu or x.is_neg() or x._is_zerotensor()
        ):
            return False
    return True


def is_strided(x: Any) -> bool:
    """True for a dense CPU tensor of no subclass, or for a compiler's stand-in for one."""
    return type(x) in _PLAIN_TYPES and x.is_cpu and x.layout is torch.strided and not x.is_nested


def without_memory(
    kind: type[Tensor], shape: Any, dtype: torch.dtype, device: Any = "cpu"
) -> Tensor:
    """A tensor of a subclass with `__torch_dispatch__`, which has a shape and nothing else."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def recorded(*tensors: Tensor | None) -> bool:
    """Whether autograd follows what is done with these tensors."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def unobserved(*tensors: Tensor | None) -> bool:
    return ordinary(*tensors) and not recorded(*tensors)


class ChangeWatch:
    """Tells whether a tensor has been changed in place, without keeping its memory alive."""

    def __init__(self, x: Tensor) -> None:
        self._alias = x.detach()  # It shares the counter of changes, and keeps it when emptied.
        with torch._C._DisableTorchDispatch():
            self._alias.data = x.new_empty(0)
        self._version = x._version

    def changed(self) -> bool:
        return self._alias._version != self._version


def version(x: Tensor) -> int | None:
    """How often x has been changed in place; None for an inference tensor, which keeps no count."""
    return None if x.is_inference() else int(x._version)


def layout_check(tensors: list[Tensor]) -> Callable[..., bool]:
    """Tells whether tensors have the types, dtypes, sizes and strides that these have now.

    It is torch.compile's own check, and several times as fast as asking each from Python.
    """
    guards: Any = torch._C._dynamo.guards
    check: Callable[..., bool] = guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check
