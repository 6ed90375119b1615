"""Masks that are nothing but a rule, and so can be made again at any other size."""

from torch import Tensor

from ..masking import BaseMask, FullMask, LengthMask, TriangularCausalMask, _UnspecifiedMask
from .objects import MaskLike

_STOCK = FullMask, LengthMask, TriangularCausalMask, _UnspecifiedMask


def rule_of(mask: MaskLike, queries: Tensor, keys: Tensor) -> type[BaseMask] | None:
    """The class of an attention mask that holds nothing but the right sizes. Otherwise None."""
    found = mask._read() if isinstance(mask, BaseMask) and _is_stock(mask) else None
    if found is None or found.allowed is not None or found.lengths is not None:
        return None
    return type(mask) if found.shape == (queries.shape[1], keys.shape[1]) else None  # type: ignore[return-value]


def by_rule(rule: type[BaseMask], queries: Tensor, keys: Tensor) -> BaseMask:
    """The mask that has this `rule_of`."""
    if issubclass(rule, FullMask):
        return rule(queries.shape[1], keys.shape[1])
    return TriangularCausalMask(queries.shape[1])


def real_tokens(lengths: MaskLike, sequence: Tensor) -> tuple[Tensor | None] | None:
    """What says all that a length mask does: bool (N, L), or None for no padding, in a tuple.

    It is None for a mask that may say more, or whose size is not that of the sequence.
    """
    found = lengths._read() if isinstance(lengths, BaseMask) and _is_stock(lengths) else None
    if found is None or found.shape != sequence.shape[:2]:
        return None
    return (None if found.kind == "all" and found.allowed is None else found.matrix(),)


def _is_stock(mask: BaseMask) -> bool:
    return type(mask) in _STOCK and mask._is_as_built()
