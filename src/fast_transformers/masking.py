"""Masks, in which True means "may attend".

All-true, causal and length masks are kept as structure: they allocate no matrix until one is read.
A matrix that has been read, assigned or overridden may say something else at any time, so from then
on attention looks at its values in every call.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ._support.mask_values import (
    FLOAT_MATRICES,
    Reading,
    as_bias,
    can_read,
    from_bools,
    has_values,
    is_full,
    is_triangle,
    prefixes,
    row_lengths,
)

__all__ = ["BaseMask", "FullMask", "LengthMask", "TriangularCausalMask"]

_Value = TypeVar("_Value")


class _fact(Generic[_Value]):
    """A property that a subclass may also assign."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self.compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, mask: Any, owner: type | None = None) -> _Value:
        return self if mask is None else self.compute(mask)  # type: ignore[return-value]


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


class _Settable(property):
    """The compiler of torch 2.9 skips a plain property's setter, and so would drop a matrix."""

    fset: Any

    def __set__(self, mask: Any, value: Any) -> None:
        self.fset(mask, value)


def _matrix(read: Callable[[Any], Tensor], slot: str, doc: str) -> Any:
    """A property whose value, once read or assigned, is held in the attribute `slot`."""
    matrix = _Settable(read, lambda mask, value: setattr(mask, slot, value))
    matrix.__doc__ = doc
    return matrix


def _float_matrix(name: str, doc: str) -> Any:
    def read(mask: "BaseMask") -> Tensor:
        return mask._hand_out("_" + name, mask.bool_matrix, lambda x: from_bools(name, x))

    return _matrix(read, "_" + name, doc)


_BOOLS = _matrix(
    lambda mask: mask._find_bool_matrix(), "_held_bools", "True where attention is allowed."
)
_LENGTHS = _matrix(
    lambda mask: mask._find_lengths(),
    "_held_lengths",
    "The number of Trues in each row. ValueError unless they come first in every row.",
)
_FLOATS = _float_matrix("float_matrix", "float32: 1 where allowed, else 0.")
_ADDITIVE = _float_matrix("additive_matrix", "float32: 0 where allowed, else -inf.")
_FINITE = _float_matrix("additive_matrix_finite", "float32: 0 where allowed, else -1e24.")
_STOCK = dict(zip(FLOAT_MATRICES, (_FLOATS, _FINITE, _ADDITIVE), strict=True))


class BaseMask:
    """A subclass supplies `bool_matrix`. The other properties derive from it, and follow it.

    Override, assign or edit any of the matrices, and attention does as it says.
    """

    bool_matrix: Tensor = _BOOLS
    float_matrix: Tensor = _FLOATS
    additive_matrix: Tensor = _ADDITIVE
    additive_matrix_finite: Tensor = _FINITE
    lengths: Tensor = _LENGTHS
    _lengths: Tensor = _LENGTHS  # Existing programs read and set it.

    _held_bools: Tensor | None = None
    _held_lengths: Tensor | None = None
    _unspecified = False

    @_fact
    def shape(self) -> torch.Size:
        """The shape of the matrices."""
        return self.bool_matrix.shape

    @_fact
    def all_ones(self) -> bool:
        """Whether everything is allowed, and no bias has been written into a matrix."""
        return self._is_all_ones()

    @_fact
    def lower_triangular(self) -> bool:
        """Whether the mask is 2-D and row i allows exactly the first i + 1 columns."""
        return self._is_lower_triangular()

    # An override may ask for these two, so they do not ask it in turn.
    def _is_all_ones(self) -> bool:
        return is_full(*self._read_matrices(overrides=False))

    def _is_lower_triangular(self) -> bool:
        return bool(is_triangle(self._read_matrices(overrides=False)[0]))

    def _is_structure(self) -> bool:
        """Whether the mask must still be what its constructor made. It reads no tensor."""
        return False

    def _allows_all(self) -> bool:
        """Whether it is known without reading a tensor that everything is allowed."""
        return False

    def _structure_matrix(self) -> Tensor | None:
        """The bool matrix that the constructor described. It is never handed out."""
        return None

    def _is_untouched(self) -> bool:
        """Whether no matrix has been handed out, assigned or overridden."""
        kind: Any = type(self)
        return (
            self._held_bools is None
            and kind.bool_matrix is _BOOLS
            and kind.lengths is _LENGTHS
            and kind.float_matrix is _FLOATS
            and kind.additive_matrix is _ADDITIVE
            and kind.additive_matrix_finite is _FINITE
            and not hasattr(self, "_float_matrix")
            and not hasattr(self, "_additive_matrix")
            and not hasattr(self, "_additive_matrix_finite")
        )

    def _find_bool_matrix(self) -> Tensor:
        if self._held_bools is None:
            raise NotImplementedError(f"{type(self).__name__} must supply bool_matrix.")
        return self._held_bools

    def _find_lengths(self) -> Tensor:
        return self._hand_out("_held_lengths", row_lengths(self.bool_matrix), torch.clone)

    def _hand_out(self, slot: str, source: Tensor, derive: Callable[[Tensor], Tensor]) -> Tensor:
        """derive(source), held in `slot`. Edits to it last until `source` changes at that entry."""
        held: Tensor | None = getattr(self, slot, None)
        if held is not None:
            origin = self._origin_of(slot)
            if origin is None or not has_values(source):
                return held
            if origin.shape == source.shape and origin.device == source.device:
                if can_read(source) and torch.equal(origin, source):
                    return held
                held.data.copy_(held.data.where(origin == source, derive(source)))
            elif torch.equal(held, derive(origin)):
                held = None
            else:
                return held
        held = derive(source) if held is None else held
        setattr(self, slot, held)
        setattr(self, slot + "_origin", (held, source.clone()))
        return held

    def _origin_of(self, slot: str) -> Tensor | None:
        """What the tensor in `slot` was derived from; None if it was assigned."""
        held, origin = getattr(self, slot + "_origin", (None, None))
        return origin if held is getattr(self, slot, None) else None

    def _read_matrices(self, overrides: bool = True) -> tuple[Tensor, Tensor | None]:
        """What the matrices say now: where attention is allowed, and the bias if there is one."""
        structure = self._structure_matrix()
        if structure is not None and self._is_structure():
            return structure, None
        reading = Reading(self.bool_matrix, structure)
        self._read_lengths(reading, overrides and type(self).lengths is not _LENGTHS)
        for name, stock in _STOCK.items():
            if getattr(type(self), name) is stock:
                if (held := getattr(self, "_" + name, None)) is not None:
                    reading.add(name, as_bias(name, held), self._origin_of("_" + name))
            elif overrides:
                reading.add(name, as_bias(name, getattr(self, name)), None)
        return reading.result()

    def _read_lengths(self, reading: Reading, overridden: bool) -> None:
        lengths, origin = self._held_lengths, self._origin_of("_held_lengths")
        if overridden:
            lengths = origin = None
            with suppress(ValueError, NotImplementedError):  # Not every mask has lengths.
                lengths = self.lengths
        if lengths is None:
            return
        if origin is None and (reading.structure is None or type(self).bool_matrix is not _BOOLS):
            reading.check_lengths(lengths)  # Both come from the program, and neither has priority.
        else:
            reading.add_lengths(lengths, origin)

    def __setstate__(self, state: Any) -> None:
        """Older files hold matrices under the names of properties, and facts that may be stale."""
        state, slots = state if isinstance(state, tuple) else (state, {})
        state = state or {}
        for name, value in {**state, **slots}.items():
            attribute = getattr(type(self), name, None)
            if name in slots or attribute in (_BOOLS, _LENGTHS, _HELD_BOOLS, *_STOCK.values()):
                setattr(self, name, value)
            elif name == "shape":
                self._restore_shape(value)
            elif name not in ("all_ones", "lower_triangular", "_allows_all"):
                self.__dict__[name] = value
        # Their derived matrices come without a record of what they were derived from.
        bools = self._held_bools
        if bools is not None and type(self).bool_matrix is _BOOLS and "_held_bools" not in state:
            for slot in ("_" + name for name in _STOCK):
                if (held := getattr(self, slot, None)) is not None and held.shape == bools.shape:
                    setattr(self, slot + "_origin", (held, bools.clone()))
            self._restore_origins(bools)

    def _restore_origins(self, bools: Tensor) -> None:
        if self._held_lengths is not None:
            self._held_lengths_origin = self._held_lengths, bools.sum(-1)

    def _restore_shape(self, shape: torch.Size) -> None:
        self.__dict__["shape"] = shape


_HELD_BOOLS = _matrix(lambda mask: mask._held_bools, "_held_bools", "bool_matrix, or None.")


class FullMask(BaseMask):
    """Any pattern, as a copy of a bool tensor; or `FullMask(n, m)`, which is all True.

    `FullMask(n)` is square, and `FullMask(N=n, M=m)` names the sizes.
    """

    _mask: Tensor = _BOOLS  # Existing programs read and set it.

    _given_pattern: Tensor | None = None
    _given_shape: torch.Size | None = None
    _device: torch.device | str = "cpu"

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
            self._given_pattern, self._given_shape = mask.clone(), mask.shape
            return
        sizes = [size for size in (mask, N, M) if size is not None]
        if (mask is None and N is None) or len(sizes) > 2:
            raise ValueError("FullMask takes a bool tensor, or one or two sizes: FullMask(n, m).")
        self._given_shape = torch.Size((_size("N", sizes[0]), _size("M", sizes[-1])))
        self._device = device

    @_fact
    def shape(self) -> torch.Size:
        if self._held_bools is None and self._given_shape is not None:
            return self._given_shape
        return self.bool_matrix.shape

    def _is_all_ones(self) -> bool:
        if self._given_pattern is None or not self._is_structure():
            return self._allows_all() or super()._is_all_ones()
        if not hasattr(self, "_pattern_is_full"):
            self._pattern_is_full = bool(self._given_pattern.all())
        return self._pattern_is_full

    def _is_lower_triangular(self) -> bool:
        if self._allows_all():
            return self.shape[0] == 0 or self.shape == (1, 1)
        if not self._is_structure():
            return super()._is_lower_triangular()
        if not hasattr(self, "_pattern_is_triangle"):
            self._pattern_is_triangle = super()._is_lower_triangular()
        return self._pattern_is_triangle

    def _is_structure(self) -> bool:
        return self._held_lengths is None and self._is_untouched()

    def _is_untouched(self) -> bool:
        return type(self)._mask is _BOOLS and BaseMask._is_untouched(self)

    def _allows_all(self) -> bool:
        return self._given_pattern is None and self._held_lengths is None and self._is_untouched()

    def _structure_matrix(self) -> Tensor | None:
        if self._given_pattern is not None or self._given_shape is None:
            return self._given_pattern
        return torch.ones((), dtype=torch.bool, device=self._device).expand(self._given_shape)

    def _find_bool_matrix(self) -> Tensor:
        if type(self)._mask is not _BOOLS:
            return self._mask
        if self._held_bools is None and (structure := self._structure_matrix()) is not None:
            self._held_bools = structure.clone(memory_format=torch.contiguous_format)
        return super()._find_bool_matrix()

    def _find_lengths(self) -> Tensor:
        if self._given_pattern is None and self._is_untouched():
            whole_rows = torch.full((self.shape[0],), self.shape[1], device=self._device)
            return self._hand_out("_held_lengths", whole_rows, torch.clone)
        return super()._find_lengths()

    def _restore_shape(self, shape: torch.Size) -> None:
        self._given_shape = shape


class LengthMask(BaseMask):
    """Entry [i, j] is j < lengths[i]. `max_len`, the width, defaults to the largest length.

    lengths [2, 3], max_len 4:    1 1 . .
                                  1 1 1 .
    """

    # Subclasses written for Idiap's library read and set these.
    _bool_matrix: Tensor | None = _HELD_BOOLS
    _max_len: Any = None
    _device: torch.device | str | None = None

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
        self._max_len, self._device = _size("max_len", max_len), lengths.device
        self._held_lengths = lengths.clamp(max=self._max_len)

    @_fact
    def shape(self) -> torch.Size:
        if self._held_bools is not None and self._origin_of("_held_bools") is None:
            return self._held_bools.shape
        rows = self._max_len if self._held_lengths is None else self._held_lengths.shape[0]
        return torch.Size((rows, self._current_width()))

    def _current_width(self) -> int:
        width = self._current_lengths().max() if self._max_len is None else self._max_len
        return int(width.ceil()) if isinstance(width, Tensor) else width

    def _current_lengths(self) -> Tensor:
        """The lengths as they are now, without handing them out."""
        if self._held_lengths is None:
            return torch.arange(1, self._max_len + 1, device=self._device)
        return self._held_lengths

    def _is_all_ones(self) -> bool:
        if not self._is_structure():
            return super()._is_all_ones()
        return bool((self._current_lengths() >= self._current_width()).all())

    def _is_lower_triangular(self) -> bool:
        if not self._is_structure():
            return super()._is_lower_triangular()
        return self._held_lengths is None or bool(self._rows_make_a_triangle())

    def _rows_make_a_triangle(self) -> Tensor:
        lengths = self._current_lengths().clamp(max=self._current_width())
        return (lengths == torch.arange(1, lengths.shape[0] + 1, device=lengths.device)).all()

    def _is_structure(self) -> bool:
        return self._is_untouched()  # The lengths are the structure, and are read in every call.

    def _structure_matrix(self) -> Tensor | None:
        if self._held_lengths is None and self._max_len is None:
            return None
        return prefixes(self._current_lengths(), self._current_width())

    def _find_bool_matrix(self) -> Tensor:
        structure = self._structure_matrix()
        if structure is None:
            return super()._find_bool_matrix()
        return self._hand_out("_held_bools", structure, torch.clone)

    def _find_lengths(self) -> Tensor:
        lengths = self._held_lengths = self._current_lengths()
        if self._held_bools is not None and has_values(lengths):
            edited = self._find_bool_matrix()
            if edited.shape[:-1] != lengths.shape:
                return row_lengths(edited)
            if not torch.equal(edited, prefixes(lengths, self._current_width())):
                lengths.data.copy_(row_lengths(edited))
        return lengths

    def _read_lengths(self, reading: Reading, overridden: bool) -> None:
        if overridden:
            reading.add_lengths(self.lengths, self._current_lengths())

    def _restore_shape(self, shape: torch.Size) -> None:
        self._max_len = shape[1]

    def _restore_origins(self, bools: Tensor) -> None:
        self._held_bools_origin = bools, self._structure_matrix()


class TriangularCausalMask(LengthMask):
    """Each of N positions sees itself and those before it.

    N = 3:    1 . .
              1 1 .
              1 1 1
    """

    def __init__(self, N: int, device: torch.device | str = "cpu") -> None:
        self._max_len, self._device = _size("N", N), device

    def _is_all_ones(self) -> bool:
        if self._held_lengths is None and self._is_structure():
            return bool(self._max_len <= 1)
        return super()._is_all_ones()


class _UnspecifiedMask(FullMask):
    """Stands for an attention mask that was left out: all True, but causal to a causal type."""

    _unspecified = True


class _BiasMask(FullMask):
    """A float tensor that is added to the scores."""

    def __init__(self, bias: Tensor) -> None:
        super().__init__(bias != -torch.inf)
        self.additive_matrix = bias

    @property
    def additive_matrix_finite(self) -> Tensor:  # type: ignore[override]
        wide = torch.promote_types(self.additive_matrix.dtype, torch.float32)
        return self.additive_matrix.to(wide).clamp(min=-1e24)

    def _read_matrices(self, overrides: bool = True) -> tuple[Tensor, Tensor | None]:
        return super()._read_matrices(overrides=False)
