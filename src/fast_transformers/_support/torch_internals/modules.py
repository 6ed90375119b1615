"""What calling a module runs beside its `forward`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.modules import module as _module

#: The attributes in which a module keeps its hooks. torch has no public way to ask for them.
HOOK_TABLES = [name for name in vars(torch.nn.Module()) if "hook" in name]
#: Those of them that a call without gradients looks at.
CALL_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks"
#: What `Module.compile` leaves on a module. It is bound to that module, so a twin must not copy it.
COMPILED_CALL = "_compiled_call_impl"
#: The method with which DataParallel copies a module, along with any forward bound to it.
REPLICATE = "_replicate_for_data_parallel"
#: The methods that calling a module runs.
MODULE_CALL = "__call__", "_call_impl", "__getattr__", "forward"


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of the module would run a hook of its own."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """Whether a call of any module would run a hook."""
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def is_compiled_module(module: torch.nn.Module) -> bool:
    """Whether `torch.compile` returned this module, or `Module.compile` was called on it."""
    return "_orig_mod" in module._modules or getattr(module, COMPILED_CALL) is not None


def dict_versions(dicts: Iterable[Any]) -> list[int]:
    """Numbers that change whenever their dicts do. Python keeps them, but only C can read them."""
    return list(map(torch._C._dynamo.guards.dict_version, dicts))
