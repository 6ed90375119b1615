"""Checks and messages for the options of constructors and builders."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """`value` as an int, or a ValueError that names the option."""
    if isinstance(value, numbers.Real) and float(value).is_integer() and float(value) >= minimum:
        return int(float(value))
    raise ValueError(f"{name} is {value!r}, but must be a whole number of at least {minimum}.")


def nearest_match(name: object, known: Iterable[str]) -> str:
    """A sentence for an error about a misspelt name: the closest known one, or all of them."""
    choices = sorted(known)
    if closest := difflib.get_close_matches(str(name), choices, n=1):
        return f"Did you mean {closest[0]!r}?"
    return f"Choose from {', '.join(choices)}."
