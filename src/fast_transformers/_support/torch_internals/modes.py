"""The modes and tensor subclasses that intercept calls to torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils import _pytree
from torch.utils._python_dispatch import (
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)


def has_function_mode() -> bool:
    """Whether a TorchFunctionMode would see a call to torch, and so miss one to a kernel.

    That of `accelerate` would not miss it, and says so with `spares_kernels`.
    """
    return torch._C._is_torch_function_mode_enabled() and not all(
        hasattr(mode, "spares_kernels") for mode in function_modes()
    )


def function_modes() -> list[Any]:
    """The running TorchFunctionModes, the innermost last. Only that one can be suspended."""
    if not torch._C._is_torch_function_mode_enabled():
        return []
    modes: list[Any] = torch.overrides._get_current_function_mode_stack()
    return modes


def sets_default_device(mode: object) -> bool:
    """Whether a TorchFunctionMode is just that of `torch.device` or `set_default_device`."""
    return type(mode).__module__ == "torch.utils._device"


def step_recorder() -> Any:
    """The innermost TorchFunctionMode if it is ours, which records a step. Otherwise None."""
    if is_compiling() or not has_function_mode():
        return None
    mode = torch.overrides._get_current_function_mode()
    return mode if getattr(mode, "records_kernels", False) is True else None


def without_function_modes() -> AbstractContextManager[Any]:
    """Lets a mode use torch from outside its own handler, and not see that."""
    return torch._C.DisableTorchFunction()


def dispatch_modes() -> list[Any]:
    """The running TorchDispatchModes: a FlopCounterMode has no other way to learn of a formula."""
    return _get_current_dispatch_mode_stack()


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Hides operators from selective checkpointing, which expects to see each one again."""
    return _disable_current_modes()


def as_plain_tensors() -> AbstractContextManager[Any]:
    """Lets a tensor subclass's `__torch_function__` call torch without being called again."""
    return torch._C.DisableTorchFunctionSubclass()


def map_instances(kind: type, function: Callable[[Any], Any], arguments: Any) -> Any:
    """Nested arguments with `function` applied to each `kind`, unpacked as torch itself does."""
    return _pytree.tree_map_only(kind, function, arguments)
