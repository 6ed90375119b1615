"""An option of a transformer builder: its name, its check and its default, in one line."""

from collections.abc import Callable
from typing import Any

from .._support.options import bias_choice, flag, real, whole_number
from ..attention_registry import Float, Int, Spec


class Option:
    """An attribute that is validated when set, and kept in its builder's `_values`.

    `default` may be a function of the builder.
    """

    def __init__(self, spec: Spec, default: Any) -> None:
        self.spec = spec
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, builder: Any, owner: type | None = None) -> Any:
        if builder is None:
            return self
        if self.name in builder._values:
            return builder._values[self.name]
        return self.default(builder) if callable(self.default) else self.default

    def __set__(self, builder: Any, value: Any) -> None:
        try:
            builder._values[self.name] = self.spec.get(value)
        except ValueError as error:
            raise ValueError(f"{self.name} is invalid: {error}") from None


def _size(minimum: int) -> Callable[[Any], int | None]:
    """None, which argparse leaves for an absent flag, is dealt with by `get()`."""
    return lambda x: None if x is None else whole_number("it", Int.get(x), minimum)


def _rate(x: Any) -> float:
    rate: float = Float.get(x)
    if not 0 <= rate <= 1:
        raise ValueError(f"it is {x!r}, but must be between 0 and 1.")
    return rate


Size = Spec(_size(1), "Size")
Count = Spec(_size(0), "Count")
Rate = Spec(_rate, "Rate")
Real = Spec(lambda x: None if x is None else real("it", Float.get(x)), "Real")
Bias = Spec(lambda x: None if x is None else bias_choice("it", x), "Bias")
#: Unlike Bool, it reads no text.
Flag = Spec(lambda x: x is not None and flag("it", x), "Flag")
