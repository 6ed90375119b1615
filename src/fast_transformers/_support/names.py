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


def by_name(names: list[str], args: tuple[Any, ...]) -> dict[str, Any]:
    """Positional arguments as keywords. The compiler of torch 2.9 takes any `zip` for strict."""
    return {names[i]: args[i] for i in range(min(len(names), len(args)))}
