"""The modes and tensor subclasses that intercept calls to torch."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import overrides
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import (
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)


class UnderlyingMode(TorchFunctionMode):
    """A mode of ours. It goes beneath those of others, which so see the calls that torch would get.

    It takes the place of any other of its kind meanwhile, and with `rests` it leaves that empty.
    """

    rests = False

    def __enter__(self) -> Any:
        stack = [overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
        _replaced.stacks.append(stack)
        others = [x for x in stack if not isinstance(x, UnderlyingMode)]
        place = sum(map(_sets_default_device, others[:1]))  # torch insists that it comes first.
        for mode in others if self.rests else [*others[:place], self, *others[place:]]:
            overrides._push_mode(mode)
        return self

    def __exit__(self, *_: object) -> None:
        for _i in range(torch._C._len_torch_function_stack()):
            overrides._pop_mode()
        for mode in _replaced.stacks.pop():
            overrides._push_mode(mode)


class _Replaced(threading.local):
    def __init__(self) -> None:
        self.stacks: list[list[Any]] = []


_replaced = _Replaced()


def function_modes() -> list[Any]:
    """The running TorchFunctionModes, the innermost last."""
    if is_compiling() or not torch._C._is_torch_function_mode_enabled():
        return []
    modes: list[Any] = overrides._get_current_function_mode_stack()
    return modes


def is_watched() -> bool:
    """Whether somebody's TorchFunctionMode expects torch's calls, and would miss a kernel's."""
    if is_compiling() or not torch._C._is_torch_function_mode_enabled():
        return False
    return not all(
        isinstance(mode, UnderlyingMode) or _sets_default_device(mode) or mode is step_recorder()
        for mode in function_modes()
    )


def _sets_default_device(mode: object) -> bool:
    """Whether a TorchFunctionMode is just that of `torch.device` or `set_default_device`."""
    return type(mode).__module__ == "torch.utils._device"


def step_recorder() -> Any:
    """The innermost TorchFunctionMode if it is ours, which records a step. Otherwise None."""
    if is_compiling() or not torch._C._is_torch_function_mode_enabled():
        return None
    mode = overrides._get_current_function_mode()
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
