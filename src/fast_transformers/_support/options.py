"""Checks and messages for the options of constructors and builders."""

import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

# These may be learnt, so a tensor stays a tensor.
_TEMPERATURES = ("softmax_temp", "temperature")


def plain(value: Any) -> Any:
    """The Python number in a NumPy scalar or a 0-d tensor that needs no gradient; else `value`."""
    is_scalar = getattr(value, "ndim", None) == 0 and not getattr(value, "requires_grad", False)
    return value.item() if is_scalar else value


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def flag(name: str, value: Any) -> bool:
    """`value` as a bool. Text and lists are refused, because "no" and [False] are truthy."""
    if value is True or value is False:
        return value
    if isinstance(number := plain(value), numbers.Real) and number in (0, 1):
        return bool(number)
    raise ValueError(f"{name} is {value!r}, but must be True or False.")


def bias_choice(name: str, value: Any) -> bool | str:
    """Which Linears have a bias: all, none, or with "qkv" the three before the attention."""
    if isinstance(value, str) and value != "qkv":
        raise ValueError(f'{name} is {value!r}, but must be True, False or "qkv".')
    return value if isinstance(value, str) else flag(name, value)


def integer(name: str, value: Any) -> int:
    """`value` as an int, or a ValueError that names the option."""
    if _is_finite(number := plain(value)) and number == int(number):
        return int(number)
    raise ValueError(f"{name} is {value!r}, but must be a whole number.")


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """`value` as an int of at least `minimum`."""
    if _is_finite(number := plain(value)) and number == int(number) and number >= minimum:
        return int(number)
    raise ValueError(f"{name} is {value!r}, but must be a whole number of at least {minimum}.")


def real(name: str, value: Any) -> Any:
    """A finite number. A dropout is between 0 and 1, and a temperature may be a tensor."""
    is_tensor = isinstance(value, Tensor) and value.is_floating_point()
    if name in _TEMPERATURES and is_tensor and (value.is_meta or value.isfinite().all()):
        return value
    number = plain(value)
    if name.endswith("dropout"):
        if number is False or (_is_finite(number) and 0 <= number <= 1):
            return float(number)
        raise ValueError(f"{name} is {value!r}, but must be a number between 0 and 1.")
    if not _is_finite(number):
        raise ValueError(f"{name} is {value!r}, but must be a finite number.")
    if name.endswith("eps") and number < 0:
        raise ValueError(f"{name} is {value!r}, but must be at least 0.")
    return number


def nearest_match(name: object, known: Iterable[str]) -> str:
    """A sentence for an error about a misspelt name: the closest known one, or all of them."""
    choices = sorted(known)
    if closest := difflib.get_close_matches(str(name), choices, n=1):
        return f"Did you mean {closest[0]!r}?"
    return f"Choose from {', '.join(choices)}."


def check_is_module(model: object) -> None:
    """A pipeline or a trainer holds its module in an attribute, which the error names."""
    if not isinstance(model, nn.Module):
        held = [
            name for name, x in getattr(model, "__dict__", {}).items() if isinstance(x, nn.Module)
        ]
        advice = f" Pass its attribute {' or '.join(f'.{name}' for name in held)}." if held else ""
        raise TypeError(
            f"model is a {type(model).__name__}, but must be a torch.nn.Module.{advice}"
        )
