"""From the masks that users pass to the `causal`, `key_mask` and `mask` of the functional layer."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._tracing import is_eager, ordinary
from ..masking import BaseMask, FullMask, LengthMask, TriangularCausalMask, _UnspecifiedMask

MaskLike: TypeAlias = BaseMask | Tensor | None


class MaskError(ValueError, RuntimeError):
    """A mask of the wrong size or kind. Existing programs catch it under either base."""


class Masks(NamedTuple):
    """Key j is allowed for query i if all three say so."""

    causal: bool  # j <= i
    key_mask: Tensor | None  # bool (N, S)
    mask: Tensor | None  # bool, 2-D or 4-D, broadcasts to (N, H, L, S)


def resolve_masks(
    queries: Tensor,
    keys: Tensor,
    attn_mask: MaskLike,
    key_lengths: MaskLike,
    *,
    causal: bool = False,
) -> Masks:
    """Check the masks against (N, L, H, E) queries and (N, S, H, E) keys, and find their structure.

    An all-True attn_mask of any size allows everything. `causal` is for types that can be nothing
    else: they take a missing mask or a triangular one of any size, and raise for the rest.
    """
    for name, tensor in (("queries", queries), ("keys", keys)):
        if tensor.dim() != 4:
            raise ValueError(f"{name} is {tuple(tensor.shape)}, but must be (N, length, H, E).")
    # Not in padding_mask: for queries, rotary takes None to mean the padding of the keys.
    unpadded = _fills(key_lengths, keys)
    key_mask = None if unpadded else padding_mask(key_lengths, keys, "key_lengths")
    if is_unspecified(attn_mask):
        return Masks(causal, key_mask, None)
    mask = as_mask(attn_mask, "attn_mask")
    if causal:
        if not mask.lower_triangular:
            raise MaskError(
                f"attn_mask {tuple(mask.shape)} is not lower triangular, but this attention is "
                "causal. Pass a TriangularCausalMask or None. For padding, use length_mask."
            )
        return Masks(True, key_mask, None)
    if mask._allows_all:
        return Masks(False, key_mask, None)

    batch, length, heads, _ = queries.shape
    is_exact = len(mask.shape) == 2 and mask.shape[0] == length and mask.shape[1] == keys.shape[1]
    if isinstance(mask, TriangularCausalMask) and is_exact:
        return Masks(bool(length > 1), key_mask, None)
    misfit = _misfit(mask.shape, batch, heads, length, keys.shape[1])
    # Looking for structure in the values is only a saving, unless the size is wrong.
    if misfit or (is_eager() and not queries.is_meta):
        if mask.all_ones:
            return Masks(False, key_mask, None)
        if is_exact and length > 1 and mask.lower_triangular:
            return Masks(True, key_mask, None)
    if misfit:
        raise MaskError(f"attn_mask is {tuple(mask.shape)}, but {misfit}")
    matrix = torch.atleast_2d(mask.bool_matrix.to(queries.device))
    return Masks(False, key_mask, matrix[:, None] if matrix.dim() == 3 else matrix)


def _fills(lengths: MaskLike, sequence: Tensor) -> bool:
    """Whether it is cheap to see that a LengthMask pads nothing in an (N, L, ...) sequence."""
    return (
        isinstance(lengths, LengthMask)
        and ordinary(lengths.lengths)
        and lengths.shape == sequence.shape[:2]
        and min(lengths.lengths.tolist(), default=0) >= sequence.shape[1]
    )


def _misfit(shape: torch.Size, batch: int, heads: int, queries: int, keys: int) -> str | None:
    """Why an attention mask of this shape does not broadcast, if it does not."""
    if len(shape) > 4:
        return "must be (L, S), (N, L, S) or (N, H, L, S)."
    axes = [(keys, "keys"), (queries, "queries"), (heads, "heads"), (batch, "samples")]
    if len(shape) == 3:
        del axes[2]
    for size, (expected, what) in zip(reversed(shape), axes, strict=False):
        if size != expected and size != 1:
            advice = " For padding, pass it as length_mask." if len(shape) == 2 else ""
            return f"there are {expected} {what}.{advice}"
    return None


def padding_mask(lengths: MaskLike, sequence: Tensor, name: str) -> Tensor | None:
    """Bool (N, L), True at the real positions of an (N, L, ...) sequence; None if all are real.

    One row serves the whole batch. A LengthMask narrower than the sequence blocks the rest.
    """
    if lengths is None:
        return None
    mask = as_mask(lengths, name)
    if mask._allows_all:
        return None
    batch, length = sequence.shape[:2]
    is_lengths = isinstance(mask, LengthMask)
    is_narrow = is_lengths and mask.shape[1] < length
    if len(mask.shape) == 2 and (mask.shape[0] == batch or mask.shape[0] == 1):
        if isinstance(mask, LengthMask) and (is_narrow or mask.shape[1] == length):
            return mask._matrix(length).to(sequence.device).expand(batch, length)
        if mask.shape[1] == length:
            return mask.bool_matrix.to(sequence.device).expand(batch, length)
    if not is_narrow and mask.all_ones:
        return None
    raise MaskError(
        f"{name} is {tuple(mask.shape)}, but there are {batch} sequences of length {length}. "
        f"Their length_mask must be ({batch}, {length})."
    )


def as_mask(mask: MaskLike, name: str) -> BaseMask:
    """A mask object for a mask object or a bare bool tensor."""
    if isinstance(mask, BaseMask):
        return mask
    if isinstance(mask, Tensor) and mask.dtype == torch.bool:
        return FullMask(mask)
    came = f"a {mask.dtype} tensor" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
    raise MaskError(
        f"{name} is {came}, but must be a bool tensor (True may attend) or a mask object, "
        "such as LengthMask(lengths)."
    )


def mask_or_all(mask: MaskLike, name: str, rows: int, sequence: Tensor) -> BaseMask:
    """A mask object; if there is none, all True over `rows` and an (N, L, ...) sequence."""
    if mask is None:
        return FullMask(rows, sequence.shape[1], device=sequence.device)
    return as_mask(mask, name) if isinstance(mask, Tensor) else mask


def mask_or_unspecified(mask: MaskLike, name: str, queries: Tensor, keys: Tensor) -> BaseMask:
    """An attention mask object; if there is none, one that remembers having been left out."""
    if mask is None:
        return _UnspecifiedMask(queries.shape[1], keys.shape[1], device=queries.device)
    return as_mask(mask, name) if isinstance(mask, Tensor) else mask


def is_unspecified(attn_mask: MaskLike) -> bool:
    """Whether the caller left the attention mask out."""
    return attn_mask is None or (isinstance(attn_mask, BaseMask) and attn_mask._unspecified)


def is_triangular(attn_mask: MaskLike) -> bool:
    """Whether an attention mask was given and is lower triangular, whatever its size."""
    return not is_unspecified(attn_mask) and as_mask(attn_mask, "attn_mask").lower_triangular
