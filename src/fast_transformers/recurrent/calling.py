"""What a call of a module runs, which neither its twin nor its `prefill` may leave out."""

from typing import Any

from torch import nn

from .._support.plain import has_shipped_forward, is_shipped_function
from .._support.torch_internals.modules import has_global_hooks, live_global_hooks, live_hooks
from .._support.torch_internals.tracing import constant_when_compiling


def lost_in_a_twin(module: nn.Module) -> str | None:
    """What the module has, beside shipped code, that was written for whole sequences."""
    if hooks := live_hooks(module):
        return f"the hook {_name(hooks[0])}"
    if "forward" in module.__dict__ or not has_shipped_forward(type(module)):
        return "a patched forward"
    return None


def lost_in_prefill(module: Any) -> str | None:
    """What the module's steps run, and its `prefill` would not."""
    if not isinstance(module, nn.Module):
        return None
    if hooks := live_hooks(module):
        return f"the hook {_name(hooks[0])}"
    if has_global_hooks() and (name := _global_hook()):
        return f"the global hook {name}"
    if "prefill" in module.__dict__:
        return None
    if "forward" in module.__dict__ or _is_patched_alone(type(module)):
        return "a patched or overridden forward"
    return None


def has_prefill(module: object) -> bool:
    """Whether it has one that is no older than its forward."""
    for ancestor in type(module).__mro__:
        if "prefill" in ancestor.__dict__:
            return True
        if "forward" in ancestor.__dict__:
            break
    return False


@constant_when_compiling
def has_our_prefill(kind: type) -> bool:
    return is_shipped_function(getattr(kind, "prefill", None))


def _is_patched_alone(kind: type[nn.Module]) -> bool:
    return not has_shipped_forward(kind) and has_our_prefill(kind)


@constant_when_compiling
def _global_hook() -> str | None:
    """torch's own only note which module is running, as when it counts operations."""
    foreign = (x for x in live_global_hooks() if not is_shipped_function(getattr(x, "__func__", x)))
    return next(map(_name, foreign), None)


def _name(hook: Any) -> str:
    return getattr(hook, "__name__", type(hook).__name__)
