"""A mask object for whatever a user passed. Layers hand those on, as users' classes expect."""

from contextlib import suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._support.values import MaskError, require
from ..masking import BaseMask, FullMask, LengthMask, _BiasMask, _UnspecifiedMask
from .reading import FLOAT_MATRICES, MatrixError, Reading, as_bias

MaskLike: TypeAlias = BaseMask | Tensor | None

_PADDING = (
    "an (N, L) tensor with 1 or True for a real token and 0 for padding, or a mask object, such as "
    "LengthMask(lengths)."
)


def read(mask: Any, name: str) -> Reading:
    """What the argument of this name says now."""
    try:
        return _as_mask(mask, name)._read()
    except MatrixError as error:
        raise MaskError(f"{name} cannot be applied: {error}") from None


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
    is_padding = "length" in name
    if isinstance(mask, BaseMask):
        return mask
    if isinstance(mask, Tensor):
        if mask.dtype == torch.bool:
            return FullMask(mask)
        if is_padding:
            return FullMask(_real_tokens(mask, name))
        if mask.is_floating_point():
            return _BiasMask(mask)
    elif (copy := _copy_of_foreign(mask)) is not None:
        return copy
    came = f"a {mask.dtype} tensor" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
    if is_padding:
        raise MaskError(f"{name} is {came}, but must be {_PADDING}")
    raise MaskError(
        f"{name} is {came}, but must be a bool tensor (True may attend), a float tensor (added to "
        "the scores) or a mask object. For padding, pass it as length_mask."
    )


def _real_tokens(mask: Tensor, name: str) -> Tensor:
    """A tokenizer's zeros and ones as bool. Whatever could be lengths or a bias is refused."""
    if mask.dim() != 2:
        came = f"a {mask.dtype} tensor of {tuple(mask.shape)}"
        raise MaskError(f"{name} is {came}, but must be {_PADDING}")
    if mask.requires_grad:
        raise MaskError(f"{name} requires a gradient, but would get none. Detach it.")
    real = mask == 1
    if mask.is_meta:
        return real
    require((real | (mask == 0)).all(), f"{name} holds other numbers, but must be {_PADDING}")
    if mask.is_floating_point() and mask.numel():
        require(
            real.any(),
            f"{name} holds only float zeros, which as a bias would hide nothing and as a "
            "tokenizer's mask everything. Pass a bool tensor, True for the real tokens.",
        )
    return real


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
