"""Masks, in which True means "may attend".

All-true, causal and length masks are kept as structure: they allocate no matrix until one is read.
A matrix that has been read, assigned or overridden may say something else at any time, so from then
on attention looks at its values in every call.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._masks import reading
from ._masks.reading import FLOAT_MATRICES, Reading, as_bias, from_bools, prefixes, row_lengths
from ._support.torch_internals.tracing import is_eager
from ._support.values import can_read, require

__all__ = ["BaseMask", "FullMask", "LengthMask", "TriangularCausalMask"]


class _Part:
    """A property that may also be assigned. The value then stays in the attribute `slot`."""

    def __init__(self, read: Callable[[Any], Any], slot: str, doc: str) -> None:
        self.read, self.slot, self.__doc__ = read, slot, doc

    def __get__(self, mask: Any, owner: type | None = None) -> Any:
        return self if mask is None else self.read(mask)

    def __set__(self, mask: Any, value: Any) -> None:
        setattr(mask, self.slot, value)


def _floats(name: str, doc: str) -> Any:
    slot, derive = "_" + name, partial(from_bools, name)
    return _Part(lambda mask: mask._hand_out(slot, mask.bool_matrix, derive), slot, doc)


def _fact(name: str, find: Callable[[Any], Any], doc: str) -> Any:
    slot = "_stated_" + name
    return _Part(lambda mask: getattr(mask, slot) if hasattr(mask, slot) else find(mask), slot, doc)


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
    """A subclass supplies `bool_matrix`. The other properties derive from it, and follow it.

    Override, assign or edit one of the matrices, and attention does as it says.
    """

    bool_matrix: Any = _Part(
        lambda x: x._bools(), "_held_bools", "True where attention is allowed."
    )
    float_matrix: Tensor = _floats("float_matrix", "float32: 1 where allowed, else 0.")
    additive_matrix: Tensor = _floats("additive_matrix", "float32: 0 where allowed, else -inf.")
    additive_matrix_finite: Tensor = _floats("additive_matrix_finite", "The same with -1e24.")
    lengths: Any = _Part(
        lambda x: x._row_lengths(),
        "_held_lengths",
        "The number of Trues in each row. ValueError unless they come first in every row.",
    )
    _lengths = lengths  # The original's name for it.
    shape: torch.Size = _fact("shape", lambda x: x._shape(), "The shape of the matrices.")
    all_ones: bool = _fact("all_ones", lambda x: x._is_all_ones(), "All allowed, with no bias.")
    # An override may ask for these two, so they do not ask it in turn.
    lower_triangular: bool = _fact(
        "lower_triangular",
        lambda x: bool(x._read(overrides=False).is_triangle()),
        "Whether the mask is 2-D and row i allows exactly the first i + 1 columns.",
    )

    _held_bools: Tensor | None = None
    _held_lengths: Tensor | None = None
    _unspecified = False

    def _built(self) -> Reading | None:
        """What the constructor described."""
        return None

    def _is_as_built(self) -> bool:
        """Whether no matrix has been handed out, assigned or overridden."""
        kind: Any = type(self)
        return (
            self._held_bools is None
            and kind.bool_matrix is BaseMask.bool_matrix
            and kind.lengths is BaseMask.lengths
            and kind.float_matrix is BaseMask.float_matrix
            and kind.additive_matrix is BaseMask.additive_matrix
            and kind.additive_matrix_finite is BaseMask.additive_matrix_finite
            and not hasattr(self, "_float_matrix")
            and not hasattr(self, "_additive_matrix")
            and not hasattr(self, "_additive_matrix_finite")
        )

    def _read(self, overrides: bool = True) -> Reading:
        """What the mask says now."""
        built = self._built()
        if built is not None and self._is_as_built():
            return built
        allowed, others = self.bool_matrix, []
        for name in FLOAT_MATRICES:
            is_own = getattr(type(self), name) is not getattr(BaseMask, name)
            if overrides if is_own else getattr(self, "_" + name, None) is not None:
                others.append((name, as_bias(name, getattr(self, name))))
        lengths = self._other_lengths(overrides and type(self).lengths is not BaseMask.lengths)
        # Lengths of another shape, such as those of segments, say nothing about the rows.
        if isinstance(lengths, Tensor) and lengths.shape == allowed.shape[:-1]:
            rows = prefixes(lengths.to(allowed.device), allowed.shape[-1])
            agree = rows.sum(-1) == allowed.sum(-1)
            if type(self).bool_matrix is not BaseMask.bool_matrix or built is None:
                # Both come from the program, and neither has priority.
                require(
                    agree.all() | (self._origin("_held_lengths") is not None),
                    "its lengths contradict bool_matrix.",
                    reading.MatrixError,
                )
            others.append(
                ("lengths", from_bools("additive_matrix", allowed.where(agree[..., None], rows)))
            )
        return reading.decide(allowed, built, others)

    def _other_lengths(self, overridden: bool) -> Tensor | None:
        """The lengths, if they could say anything else than bool_matrix."""
        if overridden:
            with suppress(ValueError, NotImplementedError):  # Not every mask has lengths.
                return self.lengths  # type: ignore[no-any-return]
        if overridden or self._held_lengths is None:
            return None
        return self._hand_out("_held_lengths", self.bool_matrix.sum(-1), torch.clone)

    def _shape(self) -> torch.Size:
        built = self._built() if self._held_bools is None else None
        return torch.Size(self.bool_matrix.shape if built is None else built.shape)

    def _is_all_ones(self) -> bool:
        found = self._read(overrides=False)
        return found.has_no_bias() and bool(found.is_full())

    def _bools(self) -> Tensor:
        if (built := self._built()) is not None:
            dense = partial(torch.clone, memory_format=torch.contiguous_format)
            return self._hand_out("_held_bools", built.matrix(), dense)
        if self._held_bools is None:
            raise NotImplementedError(f"{type(self).__name__} must supply bool_matrix.")
        return self._held_bools

    def _row_lengths(self) -> Tensor:
        return self._hand_out("_held_lengths", row_lengths(self.bool_matrix), torch.clone)

    def _hand_out(self, slot: str, source: Tensor, derive: Callable[[Tensor], Tensor]) -> Tensor:
        """derive(source), held in `slot`. Edits to it last until `source` changes at that entry."""
        held: Tensor | None = getattr(self, slot, None)
        if held is not None:
            origin = self._origin(slot)
            if origin is None:
                return held
            if origin.shape == source.shape and origin.device == source.device:
                if can_read(source) and torch.equal(origin, source):
                    return held
                if not is_eager():
                    return held.where(origin == source, derive(source))
                held.data.copy_(held.data.where(origin == source, derive(source)))
            elif not torch.equal(held, derive(origin)):
                return held
            else:
                held = None
        held = derive(source) if held is None else held
        setattr(self, slot, held)
        setattr(self, slot + "_origin", (held, source.clone()))
        return held

    def _origin(self, slot: str) -> Tensor | None:
        """What the tensor in `slot` was derived from; None if it was assigned."""
        held, origin = getattr(self, slot + "_origin", (None, None))
        return origin if held is getattr(self, slot, None) else None

    def __setstate__(self, state: Any) -> None:
        """Older files hold matrices under the names of properties, and facts that may be stale."""
        state, slots = state if isinstance(state, tuple) else (state, {})
        for name, value in {**(state or {}), **slots}.items():
            if name == "shape":
                slot = "_given_shape" if isinstance(self, FullMask) else "_stated_shape"
                vars(self).update(
                    {"_max_len": value[-1]} if isinstance(self, LengthMask) else {slot: value}
                )
            elif name not in ("all_ones", "lower_triangular"):
                is_part = name in slots or isinstance(getattr(type(self), name, None), _Part)
                setattr(self, name, value) if is_part else vars(self).update({name: value})


class FullMask(BaseMask):
    """Any pattern, as a copy of a bool tensor; or `FullMask(n, m)`, which is all True.

    `FullMask(n)` is square, and `FullMask(N=n, M=m)` names the sizes.
    """

    _mask = BaseMask.bool_matrix  # The original's name for it.
    _given_pattern: Tensor | None = None
    _given_shape: torch.Size | None = None
    _given_kind: str | None = None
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
            self._given_pattern = mask.clone()
            return
        sizes = [size for size in (mask, N, M) if size is not None]
        if (mask is None and N is None) or len(sizes) > 2:
            raise ValueError("FullMask takes a bool tensor, or one or two sizes: FullMask(n, m).")
        self._given_shape = torch.Size((_size("N", sizes[0]), _size("M", sizes[-1])))
        self._device = device

    def _built(self) -> Reading | None:
        if self._given_pattern is None:
            shape = self._given_shape
            return None if shape is None else Reading(shape, self._device, "all")
        if not is_eager():
            return reading.of_matrix(self._given_pattern)
        found = reading.of_matrix(self._given_pattern, kind=self._given_kind)
        self._given_kind = found.kind  # Every layer would search for it again.
        return found

    def _is_as_built(self) -> bool:
        is_stock = self._held_lengths is None and type(self)._mask is BaseMask.bool_matrix
        return is_stock and BaseMask._is_as_built(self)

    def _bools(self) -> Tensor:
        if type(self)._mask is not BaseMask.bool_matrix:
            return self._mask  # type: ignore[no-any-return]
        return super()._bools() if self._held_bools is None else self._held_bools

    def _row_lengths(self) -> Tensor:
        if self._given_pattern is None and BaseMask._is_as_built(self) and self._given_shape:
            whole_rows = torch.full(self.shape[:1], self.shape[1], device=self._device)
            return self._hand_out("_held_lengths", whole_rows, torch.clone)
        return super()._row_lengths()


class LengthMask(BaseMask):
    """Entry [i, j] is j < lengths[i]. `max_len`, the width, defaults to the largest length.

    lengths [2, 3], max_len 4:    1 1 . .
                                  1 1 1 .
    """

    # Subclasses written for the original read and set these.
    _bool_matrix: Any = _Part(lambda mask: mask._held_bools, "_held_bools", "bool_matrix, or None.")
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

    def _built(self) -> Reading | None:
        """The lengths are the structure, and so are read in every call."""
        lengths, width = self._held_lengths, self._max_len
        if lengths is None:
            return None if width is None else Reading((width, width), self._device, "causal")
        width = lengths.max() if width is None else width
        width = int(width.ceil()) if isinstance(width, Tensor) else width
        return Reading((lengths.shape[0], width), lengths.device, None, lengths)

    def _other_lengths(self, overridden: bool) -> Tensor | None:
        return super()._other_lengths(overridden) if overridden else None

    def _row_lengths(self) -> Tensor:
        if self._held_lengths is None:
            self._held_lengths = torch.arange(1, self._max_len + 1, device=self._device)
        lengths = self._held_lengths
        if self._held_bools is not None and is_eager() and not lengths.is_meta:
            edited = self._bools()
            if edited.shape[:-1] != lengths.shape:
                return row_lengths(edited)
            if not torch.equal(edited, prefixes(lengths, edited.shape[-1])):
                lengths.data.copy_(row_lengths(edited))
        return lengths


class TriangularCausalMask(LengthMask):
    """Each of N positions sees itself and those before it.

    N = 3:    1 . .
              1 1 .
              1 1 1
    """

    def __init__(self, N: int, device: torch.device | str = "cpu") -> None:
        self._max_len, self._device = _size("N", N), device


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
        return as_bias("additive_matrix", self.additive_matrix).clamp(min=reading.FINITE_BLOCK)

    def _read(self, overrides: bool = True) -> Reading:
        return super()._read(overrides=False)
