"""Sizes as symbols. Code that runs on them without an error does the same for all their values."""

from math import prod
from typing import Any, NoReturn

import torch

from ._operations import Unrecordable

#: Every symbol stands for a number up to this.
LARGEST = 1 << 20
#: The batch size may be 1. Any other symbol is at least 2, since torch broadcasts an axis of 1.
BATCH = "N"


class Size(torch.SymInt):
    """A positive factor times symbols, which are letters. It never turns into a number.

    A question gets an answer only if that is the same for all values. It is a SymInt because
    torch's functions take those for sizes, but none of torch's machinery for them runs.
    """

    def __init__(self, symbols: str, factor: int = 1) -> None:
        self.symbols, self.factor = symbols, factor

    def __repr__(self) -> str:
        return "·".join([str(self.factor), *self.symbols])

    def __hash__(self) -> int:
        return hash(parts(self))

    def __deepcopy__(self, memo: Any) -> "Size":
        return self

    @property
    def node(self) -> NoReturn:
        """What every method of SymInt reads."""
        raise Unrecordable(f"The number behind {self} is asked for.")

    def __mul__(self, other: Any) -> Any:
        symbols, factor = parts(other)
        return _size("".join(sorted(self.symbols + symbols)), self.factor * factor)

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        if (found := quotient(self, other)) is None:
            raise Unrecordable(f"{other} does not always divide {self}.")
        return found

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, (int, Size)) and self._always(other, 0)

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __lt__(self, other: Any) -> bool:
        return self._always(other, -1)

    def __gt__(self, other: Any) -> bool:
        return self._always(other, 1)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def _always(self, other: Any, sign: int) -> bool:
        """True if self − other always has this sign, and False if it never has."""
        (low, high), (other_low, other_high) = _bounds(self), _bounds(other)
        least, most = (0, 0) if same(self, other) else (low - other_high, high - other_low)
        signs = range((least > 0) - (least < 0), (most > 0) - (most < 0) + 1)
        if sign in signs and len(signs) > 1:
            raise Unrecordable(f"How {self} compares with {other} depends on the call.")
        return sign in signs


def parts(size: Any) -> tuple[str, int]:
    """The symbols and the factor of a Size or an int."""
    if not isinstance(size, (int, Size)):
        raise Unrecordable(f"{size!r} is no size.")
    return (size.symbols, size.factor) if isinstance(size, Size) else ("", size)


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal for all values. Unlike ==, it takes "sometimes" for no."""
    return parts(a) == parts(b)


def quotient(a: Any, b: Any) -> Any:
    """a / b, if that is whole for all values. Otherwise None."""
    (symbols, factor), (divisors, divisor) = parts(a), parts(b)
    rest = symbols
    for symbol in divisors:
        rest = rest.replace(symbol, "", 1)
    divides = divisor and factor % divisor == 0 and len(rest) + len(divisors) == len(symbols)
    return _size(rest, factor // divisor) if divides else None


def value(size: Any, values: dict[str, int]) -> int:
    symbols, factor = parts(size)
    return factor * prod(map(values.__getitem__, symbols))


def _size(symbols: str, factor: int) -> Any:
    if factor < 0:
        raise Unrecordable("A size is made negative.")
    return Size(symbols, factor) if symbols and factor else factor


def _bounds(size: Any) -> tuple[int, int]:
    symbols, factor = parts(size)
    return factor * 2 ** len(symbols.replace(BATCH, "")), factor * LARGEST ** len(symbols)
