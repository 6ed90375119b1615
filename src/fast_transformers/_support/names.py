"""What a function refers to. That chooses a route for it."""

import inspect
from functools import cache
from types import CodeType
from typing import Any


@cache
def names_in(function: Any) -> frozenset[str]:
    """The globals and attributes that a function mentions."""
    codes = [getattr(inspect.unwrap(function), "__code__", None)]
    for code in codes:
        codes += [x for x in getattr(code, "co_consts", ()) if isinstance(x, CodeType)]
    return frozenset(name for code in codes if code is not None for name in code.co_names)


def same_code(function: Any, known: Any, names: str) -> bool:
    """Whether `function` is a copy of `known`, and both use just these names."""
    if not (inspect.isfunction(function) and inspect.isfunction(known)):
        return False
    ours, theirs = (
        (
            x.co_code,
            x.co_names,
            x.co_argcount,
            [c for c in x.co_consts if c is not None and c != f.__doc__],
            f.__defaults__,
        )
        for f, x in ((function, function.__code__), (known, known.__code__))
    )
    return ours == theirs and set(known.__code__.co_names) == set(names.split())


def by_name(names: list[str], args: tuple[Any, ...]) -> dict[str, Any]:
    """Positional arguments as keywords. The compiler of torch 2.9 takes any `zip` for strict."""
    return {names[i]: args[i] for i in range(min(len(names), len(args)))}
