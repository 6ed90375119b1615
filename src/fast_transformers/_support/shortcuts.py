"""When a call can be left out without anybody noticing.

There is one rule: nothing but shipped code would have run. A hook, a subclass, and a patch of the
instance, its class or a function of torch that it reaches each break it.
"""

from types import ModuleType
from typing import TypeGuard, TypeVar

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from .stock_code import stock_code
from .torch_internals.modules import MODULE_CALL, has_global_hooks, has_hooks
from .torch_internals.tracing import constant_when_compiling

_Kind = TypeVar("_Kind", bound=nn.Module)


@constant_when_compiling
def _stock_methods(owner: type | ModuleType, *names: str) -> frozenset[str] | None:
    """The methods that a call of `owner.name` may run, or None if it would meet a patch."""
    code = stock_code(owner, *names)
    return code.methods if code.holds() else None


def is_unmodified(module: nn.Module, *names: str) -> bool:
    """`is_stock`, but for the module's class and for global hooks."""
    if has_hooks(module) or (methods := _stock_methods(type(module), *MODULE_CALL, *names)) is None:
        return False
    if is_compiling():  # It cannot trace the faster form.
        return not any(name in module.__dict__ for name in methods)
    return module.__dict__.keys().isdisjoint(methods)


def is_stock(module: object, kind: type[_Kind], *methods: str) -> TypeGuard[_Kind]:
    """Whether calling `module`, or these methods of it, runs the shipped code of `kind` alone."""
    return type(module) is kind and not has_global_hooks() and is_unmodified(module, *methods)


def is_stock_function(function: object, name: str) -> bool:
    """Whether `function` is torch.nn.functional's own of this name, and would meet no patch."""
    return function is getattr(functional, name) and _stock_methods(functional, name) is not None


def is_plain_dropout(module: nn.Module) -> bool:
    """Whether `module` is stock dropout (or none), so that a kernel may do its work.

    Global hooks do not count: a profiler must not make attention form its L×S weights.
    """
    return type(module) in (nn.Dropout, nn.Identity) and is_unmodified(module)


def dropout_rate(module: nn.Module) -> float:
    """The probability with which `module` drops an entry right now."""
    return getattr(module, "p", 0.0) if module.training else 0.0


def drop(dropout: nn.Module, x: Tensor) -> Tensor:
    """dropout(x), without the cost of a module call when that would do nothing."""
    if is_stock(dropout, nn.Dropout) and not (dropout.training and dropout.p):
        return x
    dropped: Tensor = dropout(x)
    return dropped
