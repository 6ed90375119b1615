"""Specs validate, and where it makes sense convert, the value of an option."""

import math
from collections import abc
from typing import Any

from .._support.options import flag, nearest_match, plain
from ..events import EventDispatcher

__all__ = [
    "Bool",
    "Callable",
    "Choice",
    "EventDispatcherInstance",
    "Float",
    "Int",
    "Optional",
    "Spec",
]


class Spec:
    """`predicate` returns the value to use, or raises ValueError. A spec equals only itself."""

    def __init__(self, predicate: abc.Callable[[Any], Any], name: str = "CustomSpec") -> None:
        self._predicate = predicate
        self._name = name

    def __repr__(self) -> str:
        return self._name

    def get(self, x: Any) -> Any:
        """The validated value."""
        return self._predicate(x)

    def check(self, x: Any) -> bool:
        """Whether `x` is acceptable."""
        try:
            self.get(x)
        except (ValueError, TypeError):
            return False
        return True


class Choice(Spec):
    """One of the given values."""

    def __init__(self, choices: abc.Collection[Any]) -> None:
        super().__init__(self._choose, f"Choice({choices!r})")
        self._choices = list(choices)

    def _choose(self, x: Any) -> Any:
        if x not in self._choices:
            raise ValueError(f"{x!r} is not a choice. {nearest_match(x, map(str, self._choices))}")
        return x

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Choice) and self._choices == other._choices

    def __hash__(self) -> int:
        return hash(Choice)


class Optional(Spec):
    """What `spec` accepts, or None, which stands for `default`."""

    def __init__(self, spec: Spec, default: Any = None) -> None:
        super().__init__(self._fill, f"Optional({spec!r}, {default!r})")
        self._spec = spec
        self._default = default

    def _fill(self, x: Any) -> Any:
        return self._default if x is None else self._spec.get(x)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Optional):
            return False
        return (self._spec, self._default) == (other._spec, other._default)

    def __hash__(self) -> int:
        return hash(Optional)


def _to_float(x: Any) -> float:
    try:
        number = math.nan if plain(x) is True else float(x)
    except (TypeError, ValueError):
        number = math.nan
    if math.isnan(number):
        raise ValueError(f"{x!r} is not a number.")
    return number


def _to_int(x: Any) -> int:
    if plain(x) is False or not _to_float(x).is_integer():
        raise ValueError(f"{x!r} is not a whole number.")
    return int(x)


def _to_bool(x: Any) -> bool:
    if not isinstance(x, str):
        return x is not None and flag("it", x)
    if x.lower() in ("true", "yes", "on", "1"):
        return True
    if x.lower() in ("false", "no", "off", "0", ""):
        return False
    raise ValueError(f"{x!r} is neither true nor false.")


def _require_callable(x: Any) -> Any:
    if not callable(x):
        raise ValueError(f"{x!r} is not callable.")
    return x


def _require_dispatcher(x: Any) -> Any:
    if not isinstance(x, (str, EventDispatcher)):
        raise ValueError(f"{x!r} is neither an EventDispatcher nor the name of one.")
    return x


Int = Spec(_to_int, "Int")
Float = Spec(_to_float, "Float")
Bool = Spec(_to_bool, "Bool")
Callable = Spec(_require_callable, "Callable")
EventDispatcherInstance = Spec(_require_dispatcher, "EventDispatcherInstance")
