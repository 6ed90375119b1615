"""Running somebody's function with ours in the place of some that it calls."""

import inspect
from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any

from torch.compiler import is_compiling

from ..._support.names import names_in


class Rebound:
    """A function, decorators and all, with other values for some of its globals.

    The original and its Python module stay as they are, so no other model or thread is affected.
    """

    def __init__(self, function: Any, replacements: Mapping[str, Any]) -> None:
        self._source = inspect.unwrap(function).__globals__
        used = names_in(function) | {"__builtins__", "__package__"}
        self._shared = tuple((used & self._source.keys()) - replacements.keys())
        self._globals = {name: self._source[name] for name in self._shared} | dict(replacements)
        self._function, self._original = self._copy(function), function
        self._replaced = [(x, self._source[x]) for x in replacements if x in self._source]

    def _copy(self, function: Any) -> FunctionType:
        scope, cells = self._globals, function.__closure__
        if inner := getattr(function, "__wrapped__", None):
            scope, ours = function.__globals__, CellType(self._copy(inner))
            cells = tuple(ours if _holds(cell, inner) else cell for cell in cells or ())
        copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            # Somebody may have patched one since.
            if any(self._source[name] is not theirs for name, theirs in self._replaced):
                return self._original(*args, **kwargs)
            for name in self._shared:
                self._globals[name] = self._source[name]
        return self._function(*args, **kwargs)


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value
