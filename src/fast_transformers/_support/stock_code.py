"""Whether the code behind a call is still that which torch and this package shipped.

No list says what to watch. It is read off the code itself: every method, and every function of
torch, that a function names, and so on through the functions that those are.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

_PACKAGE = __name__.partition(".")[0]
_FOLDERS = str(Path(torch.__file__).parent), *sys.modules[_PACKAGE].__path__
_FOLLOWED = "torch.nn.functional", "torch.nn.modules.", _PACKAGE
_PLUMBING = torch.nn.Module.__module__  # It calls hooks and `forward`, and computes nothing.

_Found = dict[tuple[Any, str], Any]  # By the class or Python module that has it, and its name.


class StockCode:
    """Tells, in about a microsecond, whether a call of `owner.name` would meet any patch."""

    def __init__(self, owner: type | ModuleType, *names: str) -> None:
        self._owner, self._names = owner, names
        self._look()

    def holds(self) -> bool:
        try:
            for read, owner, seen in self._watched:
                if read(owner) != seen:
                    break
            else:
                return self._is_stock
        except AttributeError:
            pass
        self._look()
        return self._is_stock

    def _look(self) -> None:
        found: _Found = {}
        seen: set[object] = set()
        for name in self._names:
            _visit(self._owner, name, found, seen)
        names: dict[Any, list[str]] = {}
        for owner, name in found:
            names.setdefault(owner, []).append(name)
        readers: list[tuple[Callable[[Any], object], Any]] = [(_count_attributes, self._owner)]
        readers += [(attrgetter(*listed), owner) for owner, listed in names.items()]
        #: The methods that an instance's own attribute would stand in for.
        self.methods = frozenset(names.get(self._owner, ()))
        #: The classes and Python modules in which a patch would have to stand.
        self.homes = {home for x in (self._owner, *names) for home in getattr(x, "__mro__", [x])}
        self._is_stock = all(_is_shipped(*place, value) for place, value in found.items())
        self._watched = [(read, owner, read(owner)) for read, owner in readers]


stock_code = cache(StockCode)


def _count_attributes(owner: object) -> int:
    return len(owner.__dict__)


def _visit(owner: Any, name: str, found: _Found, seen: set[object]) -> None:
    """Notes `owner.name` if it is code, and visits what it names: on self, a tensor or a module."""
    if (owner, name) in seen:
        return
    seen.add((owner, name))
    value = inspect.getattr_static(owner, name, None)
    function = _function_of(value)
    if not callable(function) or isinstance(function, type):
        return
    # Our own functions are no program's to patch, and those of torch.ops are not Python's.
    if isinstance(owner, type) or not owner.__name__.startswith((_PACKAGE, "torch.ops")):
        found[owner, name] = value
    if not isinstance(function, FunctionType):
        return
    home = function.__globals__.get("__name__", "")
    if home == _PLUMBING or not home.startswith(_FOLLOWED):
        return
    names, owners = set(_names(function.__code__)), [sys.modules[home]]
    for module in owners:
        named: list[Any] = [vars(module).get(name) for name in names]
        owners += [x for x in named if _is_watched_module(x) and x not in owners]
    for other in *owners, torch.Tensor, *([owner] if isinstance(owner, type) else []):
        for name in names:
            _visit(other, name, found, seen)


def _function_of(value: Any) -> Any:
    if isinstance(value, (staticmethod, classmethod)):
        return value.__func__
    return value.fget if isinstance(value, property) else value


def _is_watched_module(value: object) -> bool:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] in ("torch", _PACKAGE)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_shipped(owner: Any, name: str, value: Any) -> bool:
    """Whether `value` was written by torch or by us, for this very place."""
    function = _function_of(value)
    if isinstance(function, FunctionType):
        # By its file, since functools.wraps copies the names.
        if not function.__code__.co_filename.startswith(_FOLDERS):
            return False
        written_in = function.__qualname__.rpartition(".")[0]
        if isinstance(owner, type) and written_in not in [c.__qualname__ for c in owner.__mro__]:
            return False
    elif not (inspect.isbuiltin(function) or hasattr(function, "__objclass__")):
        return False
    return name.startswith("_") or name.replace("_", "") == function.__name__.replace("_", "")
