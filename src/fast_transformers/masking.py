"""Masks, in which True means "may attend".

All-true, causal and length masks are kept as structure: they allocate no matrix until one is read.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

__all__ = ["BaseMask", "FullMask", "LengthMask", "TriangularCausalMask"]

_Value = TypeVar("_Value")


class _cached(Generic[_Value]):
    """functools.cached_property without its lock, which torch.compile cannot trace."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self.compute = compute
        self.name = compute.__name__
        self.__doc__ = compute.__doc__

    def __get__(self, mask: Any, owner: type | None = None) -> _Value:
        if mask is None:
            return self  # type: ignore[return-value]
        value = self.compute(mask)
        # Reached through super(), it must not shadow the subclass's own property.
        if getattr(type(mask), self.name) is self:
            setattr(mask, self.name, value)
        return value


def _size(name: str, value: Any) -> int:
    """A non-negative integer. Symbolic sizes pass untouched, since converting freezes them."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, (int, torch.SymInt)):
        try:
            value = operator.index(value)
        except TypeError:
            raise ValueError(f"{name} is {value!r}, but must be an integer size.") from None
    if value < 0:
        raise ValueError(f"{name} is {value}, but a size cannot be negative.")
    return value  # type: ignore[no-any-return]


class BaseMask:
    """A subclass supplies `bool_matrix`. The other properties derive from it and are cached."""

    # Structure known without reading a tensor, which keeps compiled graphs whole.
    _allows_all = False
    _unspecified = False

    @_cached
    def bool_matrix(self) -> Tensor:
        """True where attention is allowed."""
        raise NotImplementedError(f"{type(self).__name__} must supply bool_matrix.")

    @_cached
    def shape(self) -> torch.Size:
        """The shape of the matrices."""
        return self.bool_matrix.shape

    @_cached
    def float_matrix(self) -> Tensor:
        """float32: 1 where allowed, else 0."""
        return self.bool_matrix.float()

    @_cached
    def additive_matrix(self) -> Tensor:
        """float32: 0 where allowed, else -inf."""
        return self._additive(-torch.inf)

    @_cached
    def additive_matrix_finite(self) -> Tensor:
        """float32: 0 where allowed, else -1e24."""
        return self._additive(-1e24)

    @_cached
    def lengths(self) -> Tensor:
        """The number of Trues in each row. ValueError unless they come first in every row."""
        if not self._rows_are_prefixes():
            raise ValueError("The mask has no lengths: in some row a True follows a False.")
        return self.bool_matrix.sum(-1)

    @_cached
    def _lengths(self) -> Tensor:
        """`lengths`, under the name that existing programs read."""
        return self.lengths

    @_cached
    def all_ones(self) -> bool:
        """Whether everything is allowed."""
        return bool(self.bool_matrix.all())

    @_cached
    def lower_triangular(self) -> bool:
        """Whether the mask is 2-D and row i allows exactly the first i + 1 columns."""
        if len(self.shape) != 2 or not self._rows_are_prefixes():
            return False
        rows = torch.arange(self.shape[0], device=self.lengths.device)
        return bool((self.lengths == rows + 1).all())

    def _rows_are_prefixes(self) -> bool:
        return not (self.bool_matrix[..., 1:] > self.bool_matrix[..., :-1]).any()

    def _additive(self, blocked: float) -> Tensor:
        zeros = torch.zeros_like(self.bool_matrix, dtype=torch.float32)
        return zeros.masked_fill_(~self.bool_matrix, blocked)


class FullMask(BaseMask):
    """Any pattern, as a copy of a bool tensor; or `FullMask(n, m)`, which is all True.

    `FullMask(n)` is square, and `FullMask(N=n, M=m)` names the sizes.
    """

    def __init__(
        self,
        mask: Tensor | int | None = None,
        N: int | None = None,
        M: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        if isinstance(mask, Tensor):
            if mask.dtype != torch.bool:
                raise ValueError(f"mask is {mask.dtype}, but must be torch.bool (True may attend).")
            self.bool_matrix = mask.clone()
            self.shape = mask.shape
            return
        sizes = [size for size in (mask, N, M) if size is not None]
        if (mask is None and N is None) or len(sizes) > 2:
            raise ValueError("FullMask takes a bool tensor, or one or two sizes: FullMask(n, m).")
        self.shape = torch.Size((_size("N", sizes[0]), _size("M", sizes[-1])))
        self._device = device
        self._allows_all = self.all_ones = True

    @_cached
    def bool_matrix(self) -> Tensor:
        return torch.ones(self.shape, dtype=torch.bool, device=self._device)

    @_cached
    def lengths(self) -> Tensor:
        if self._allows_all:
            return torch.full((self.shape[0],), self.shape[1], device=self._device)
        return super().lengths

    def _rows_are_prefixes(self) -> bool:
        return self._allows_all or super()._rows_are_prefixes()


class LengthMask(BaseMask):
    """Entry [i, j] is j < lengths[i]. `max_len`, the width, defaults to the largest length.

    lengths [2, 3], max_len 4:    1 1 . .
                                  1 1 1 .
    """

    def __init__(
        self,
        lengths: Tensor | Sequence[int],
        max_len: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        lengths = torch.as_tensor(lengths, device=device)
        if lengths.dim() != 1 or lengths.dtype == torch.bool:
            raise ValueError(
                f"lengths is {tuple(lengths.shape)} of {lengths.dtype}, but must hold one number "
                "per sequence. For a bool matrix, use FullMask."
            )
        lengths = (lengths.ceil() if lengths.is_floating_point() else lengths).long().clamp(min=0)
        if max_len is None:
            max_len = int(lengths.max()) if len(lengths) else 0
        width = _size("max_len", max_len)
        self.shape = torch.Size((lengths.shape[0], width))
        self.lengths = self._lengths = lengths.clamp(max=width)

    @_cached
    def bool_matrix(self) -> Tensor:
        return self._matrix(self.shape[1])

    @_cached
    def all_ones(self) -> bool:
        return bool((self.lengths == self.shape[1]).all())

    def _matrix(self, width: int) -> Tensor:
        return torch.arange(width, device=self.lengths.device) < self.lengths[:, None]

    def _rows_are_prefixes(self) -> bool:
        return True


class TriangularCausalMask(LengthMask):
    """Each of N positions sees itself and those before it.

    N = 3:    1 . .
              1 1 .
              1 1 1
    """

    def __init__(self, N: int, device: torch.device | str = "cpu") -> None:
        size = _size("N", N)
        self.shape = torch.Size((size, size))
        self.lengths = self._lengths = torch.arange(1, size + 1, device=device)
        self.lower_triangular = True

    @_cached
    def all_ones(self) -> bool:
        return self.shape[0] <= 1


class _UnspecifiedMask(FullMask):
    """Stands for an attention mask that was left out: all True, but causal to a causal type."""

    _unspecified = True
