"""A mask object for whatever a user passed. Layers hand those on, as users' classes expect."""

from contextlib import suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._masks.reading import FLOAT_MATRICES, Reading, as_bias
from .._support.values import MaskError, require
from ..masking import BaseMask, FullMask, LengthMask, _BiasMask, _UnspecifiedMask

MaskLike: TypeAlias = BaseMask | Tensor | None


def read(mask: Any, name: str) -> Reading:
    """What the argument of this name says now."""
    try:
        return _as_mask(mask, name)._read()
    except MaskError as error:
        if str(error).startswith("its "):
            raise MaskError(f"{name} cannot be applied: {error}") from None
        raise


def without_bias(found: Reading, name: str, attention: object = None) -> Reading:
    """Passes only a bias of 0 and −inf, which a compiled graph cannot tell from any other."""
    if (bias := found.bias) is not None:
        refuser = "this attention" if attention is None else type(attention).__name__
        require(
            not bias.requires_grad and ((bias == 0) | (bias == -torch.inf)).all(),
            f"{name} holds a bias or weights, which {refuser} cannot apply here. Full, local, "
            "exact-topk, reformer and aft-full attention can, on whole sequences in one process.",
        )
    return found if bias is None else Reading(*found[:-1])


def _as_mask(mask: Any, name: str) -> BaseMask:
    """A mask object for one, for a bare tensor, or for an object with some of the matrices."""
    takes_floats = "length" not in name
    if isinstance(mask, BaseMask):
        return mask
    if isinstance(mask, Tensor):
        if mask.dtype == torch.bool:
            return FullMask(mask)
        if takes_floats and mask.is_floating_point():
            return _BiasMask(mask)
    elif (copy := _copy_of_foreign(mask)) is not None:
        return copy
    came = f"a {mask.dtype} tensor" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
    bias = ", a float tensor (added to the scores)" if takes_floats else ""
    raise MaskError(
        f"{name} is {came}, but must be a bool tensor (True may attend){bias} or a mask object, "
        "such as LengthMask(lengths)."
    )


def _copy_of_foreign(foreign: object) -> BaseMask | None:
    """A mask with the matrices that an object of another class has now."""
    found = {}
    for name in ("bool_matrix", *FLOAT_MATRICES, "lengths"):
        with suppress(AttributeError, NotImplementedError, ValueError):
            if isinstance(matrix := getattr(foreign, name), Tensor):
                found[name] = matrix
    if not found:
        return None
    name, first = next(iter(found.items()))
    if name == "lengths":
        return LengthMask(first)
    if name != "bool_matrix":
        first = as_bias(name, first) != -torch.inf
    mask = BaseMask()
    for name, matrix in {**found, "bool_matrix": first.bool()}.items():
        setattr(mask, name, matrix)
    return mask


def mask_or_all(mask: MaskLike, name: str, rows: int, sequence: Tensor) -> BaseMask:
    """A mask object; if there is none, all True over `rows` and an (N, L, ...) sequence."""
    if mask is None:
        return FullMask(rows, sequence.shape[1], device=sequence.device)
    return _as_mask(mask, name) if isinstance(mask, Tensor) else mask


def mask_or_unspecified(mask: MaskLike, name: str, queries: Tensor, keys: Tensor) -> BaseMask:
    """An attention mask object; if there is none, one that remembers having been left out."""
    if mask is None:
        return _UnspecifiedMask(queries.shape[1], keys.shape[1], device=queries.device)
    return _as_mask(mask, name) if isinstance(mask, Tensor) else mask


def is_unspecified(attn_mask: MaskLike) -> bool:
    """Whether the caller left the attention mask out. A layer may have edited it since."""
    return attn_mask is None or (isinstance(attn_mask, BaseMask) and attn_mask._unspecified)
