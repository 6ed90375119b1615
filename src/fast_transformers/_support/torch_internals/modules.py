"""What calling a module runs beside its `forward`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.modules import module as _module

from ..private_names import private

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

_KINDS = "forward_pre", "forward", "backward_pre", "backward"


def _has_known_tables(module: Any) -> bool:
    own = {*(f"_{kind}_hooks" for kind in _KINDS), COMPILED_CALL, REPLICATE, *MODULE_CALL}
    shared = {f"_global_{kind}_hooks" for kind in _KINDS}
    return own <= set(dir(module.Module())) and shared <= vars(module).keys()


def _counts_changes(version: Any) -> bool:
    before = version(table := {"key": 0})
    table["key"] = 1
    return bool(version(table) != before)


_knows_tables = private("torch.nn.modules:module", None, _has_known_tables) is not None
_dict_version = private("torch._C._dynamo.guards:dict_version", lambda _: object(), _counts_changes)


def _any_hooks(owner: object) -> list[Any]:
    """Where the tables are not the known ones, all that may be a hook counts."""
    tables = [x for name, x in vars(owner).items() if "hook" in name and isinstance(x, dict)]
    return [hook for table in tables for hook in table.values()]


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of the module would run a hook of its own."""
    if not _knows_tables:
        return bool(_any_hooks(module))
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """Whether a call of any module would run a hook."""
    if not _knows_tables:
        return bool(_any_hooks(_module))
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def live_hooks(module: torch.nn.Module) -> list[Any]:
    """The module's own hooks that a call would run now. Those for backward need gradients."""
    if not _knows_tables:
        return _any_hooks(module)
    tables = [module._forward_pre_hooks, module._forward_hooks]
    if torch.is_grad_enabled():
        tables += [module._backward_pre_hooks, module._backward_hooks]
    return [hook for table in tables for hook in table.values()]


def live_global_hooks() -> list[Any]:
    """`live_hooks`, of those that are for every module."""
    if not _knows_tables:
        return _any_hooks(_module)
    tables = [_module._global_forward_pre_hooks, _module._global_forward_hooks]
    if torch.is_grad_enabled():
        tables += [_module._global_backward_pre_hooks, _module._global_backward_hooks]
    return [hook for table in tables for hook in table.values()]


def is_compiled_module(module: torch.nn.Module) -> bool:
    """Whether `torch.compile` returned this module, or `Module.compile` was called on it."""
    return "_orig_mod" in module._modules or getattr(module, COMPILED_CALL, None) is not None


def dict_versions(dicts: Iterable[Any]) -> list[int]:
    """Numbers that change whenever their dicts do. Python keeps them, but only C can read them."""
    return list(map(_dict_version, dicts))
