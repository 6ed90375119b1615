"""Is this module plain? Only then may a kernel or a replay do its work without calling it.

Plain means that nothing but shipped code would have run. A hook, a subclass, and a patch of the
instance, its class or a function of torch that it calls each break that.
"""

import gc
import inspect
import sys
from collections.abc import Iterable
from functools import cache
from operator import attrgetter
from types import FunctionType
from typing import Any, TypeGuard, TypeVar

import torch
from torch import nn
from torch.compiler import is_compiling

from .torch_internals.modules import MODULE_CALL, has_global_hooks, has_hooks
from .torch_internals.tracing import constant_when_compiling

_Kind = TypeVar("_Kind", bound=nn.Module)

_PACKAGES = "torch", __name__.partition(".")[0], "transformers"
#: The functions of `torch` and `torch.nn.functional` that a module's forward calls.
_CALLS = {
    nn.Linear: "linear",
    nn.Embedding: "embedding",
    nn.LayerNorm: "layer_norm",
    nn.RMSNorm: "rms_norm",
    nn.Dropout: "dropout",
    nn.MultiheadAttention: "multi_head_attention_forward scaled_dot_product_attention linear",
    nn.Module: "relu gelu silu sigmoid logsigmoid softplus tanh exp log sqrt rsqrt clamp cat",
}


def is_plain(module: Any, kind: type[_Kind] | None = None) -> TypeGuard[_Kind]:
    """Whether a call of `module`, which must be exactly a `kind`, runs shipped code alone.

    It does not ask the children.
    """
    return runs_shipped_code(module, kind) and not has_hooks(module) and not has_global_hooks()


def runs_shipped_code(module: Any, kind: type | None = None, but: str = "") -> bool:
    """`is_plain`, apart from hooks, and from the one method that the instance may replace."""
    methods = shipped_methods(type(module)) if kind is None or type(module) is kind else None
    if methods is None:
        return False
    if is_compiling():  # It cannot trace the faster form.
        return not any(name in module.__dict__ for name in methods if name != but)
    return bool(module.__dict__.keys() & methods <= {but})


@constant_when_compiling
def shipped_methods(kind: type) -> frozenset[str] | None:
    """The methods that a call may run, or None if the class is foreign or patched."""
    code = _code_of_class(kind)
    return code.methods if code is not None and code.is_shipped() else None


def namespaces(kinds: Iterable[type]) -> list[dict[str, Any]]:
    """While none of these changes, nor does what `shipped_methods` says of the classes."""
    bases = {base for kind in kinds for base in kind.__mro__}
    # A class shows its dictionary only through a proxy.
    return [*gc.get_referents(*map(vars, bases)), vars(torch), vars(nn.functional)]


@constant_when_compiling
def has_shipped_forward(kind: Any) -> bool:
    """Whether a call leads straight to a forward of ours or torch's, if only an inherited one."""
    return kind.__call__ is nn.Module.__call__ and _code_of_forward(kind).is_shipped()


@constant_when_compiling
def is_torch_function(name: str) -> bool:
    """Whether `torch` and `torch.nn.functional` still have their own functions of this name."""
    return _code_of_function(name).is_shipped()


class _Code:
    """The methods of a class, and some functions of torch. Replacing one has it judged again."""

    def __init__(self, kind: type | None, methods: Iterable[str], functions: list[str]) -> None:
        self.methods = frozenset(methods)
        places: dict[Any, list[str]] = {kind: list(self.methods)}
        places |= {x: [f for f in functions if hasattr(x, f)] for x in (torch, nn.functional)}
        self._places = [(owner, attrgetter(*x), x) for owner, x in places.items() if x]
        self._seen: list[Any] | None = None

    def is_shipped(self) -> bool:
        found = [read(owner) for owner, read, _ in self._places]
        if found != self._seen:
            verdicts = (_is_shipped(owner, x) for owner, _, names in self._places for x in names)
            self._verdict, self._seen = all(verdicts), found
        return self._verdict


@cache
def _code_of_function(name: str) -> _Code:
    return _Code(None, (), [name])


@cache
def _code_of_forward(kind: type) -> _Code:
    return _Code(kind, ["forward"], [])


@cache
def _code_of_class(kind: type) -> _Code | None:
    if kind.__module__.partition(".")[0] not in _PACKAGES:
        return None
    never_called = "reset_parameters", "kernel_condition"
    own = [x for x in set(dir(kind)) - set(dir(nn.Module)) if not x.endswith(never_called)]
    methods = [x for x in own if inspect.isroutine(getattr(kind, x))]
    methods += MODULE_CALL if issubclass(kind, nn.Module) else ()
    return _Code(kind, methods, next((_CALLS[x] for x in kind.__mro__ if x in _CALLS), "").split())


def _is_shipped(owner: Any, name: str) -> bool:
    """Whether `owner.name` was written by its makers, for this very place."""
    function = getattr(owner, name)
    function = getattr(function, "__func__", function)
    if function is nn.Module.forward:  # That of a list of modules, which nobody calls.
        return True
    if not is_shipped_function(function):
        return False
    if isinstance(owner, type) and isinstance(function, FunctionType):
        written_in = function.__qualname__.rpartition(".")[0]
        if written_in not in [base.__qualname__ for base in owner.__mro__]:
            return False
    return name.startswith("_") or name.replace("_", "") == function.__name__.replace("_", "")


def is_shipped_function(function: Any) -> bool:
    """Whether it is one of torch's, transformers' or ours."""
    if not isinstance(function, FunctionType):
        return inspect.isbuiltin(function) and str(function.__module__).startswith("torch")
    # By its file, since functools.wraps copies the names.
    folders = [x for name in _PACKAGES if name in sys.modules for x in sys.modules[name].__path__]
    return function.__code__.co_filename.startswith(tuple(folders))
