"""From the masks that users pass to the `causal`, `key_mask` and `mask` of the functional layer."""

import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._support.devices import sent
from .._support.mask_values import (
    FLOAT_MATRICES,
    as_bias,
    can_read,
    is_full,
    is_triangle,
    paired_axes,
    prefixes,
    require,
)
from .._support.mask_values import MaskError as MaskError
from .._support.torch_internals.tensors import ordinary
from ..functional.padding import is_tame, tamed
from ..masking import BaseMask, FullMask, LengthMask, _BiasMask, _UnspecifiedMask

MaskLike: TypeAlias = BaseMask | Tensor | None
#: The biases that a type can add to its scores: any, one per key from key_lengths, or none.
Biases: TypeAlias = Literal["any", "key", "none"]


class Masks(NamedTuple):
    """Key j is allowed for query i if all three say so."""

    causal: bool  # j <= i
    key_mask: Tensor | None  # bool (N, S)
    mask: Tensor | None  # bool, or a float bias; 2-D or 4-D, broadcasts to (N, H, L, S)


def resolve_masks(
    queries: Tensor,
    keys: Tensor,
    attn_mask: MaskLike,
    key_lengths: MaskLike,
    *,
    causal: bool = False,
    biases: Biases = "any",
    attention: object = None,
) -> Masks:
    """Check the masks against (N, L, H, E) queries and (N, S, H, E) keys, and find their structure.

    An all-True attn_mask of any size allows everything. `causal` is for types that can be nothing
    else: they take a missing mask or a triangular one of any size, and raise for the rest. A bias
    beyond `biases` is refused in the name of `attention`.
    """
    if queries.dim() != 4 or keys.dim() != 4:
        name, tensor = ("queries", queries) if queries.dim() != 4 else ("keys", keys)
        raise ValueError(f"{name} is {tuple(tensor.shape)}, but must be (N, length, H, E).")
    key_mask = key_bias = mask = None
    # Not in padding_mask: for queries, rotary takes None to mean the padding of the keys.
    if not _fills(key_lengths, keys):
        key_mask, key_bias = padding_and_bias(key_lengths, keys, "key_lengths")
    if attn_mask is not None:
        given = as_mask(attn_mask, "attn_mask", floats=True)
        if causal:
            _check_causal(given, attention)
        elif not given._allows_all():
            causal, mask = _pattern(given, queries, keys, biases == "any", attention)
    if key_bias is not None and biases == "none":
        _refuse_bias(key_bias, "key_lengths", attention)
    elif key_bias is not None:
        key_bias = key_bias[:, None, None]
        if mask is None:
            mask = key_bias
        else:
            mask = key_bias.where(mask, -torch.inf) if mask.dtype == torch.bool else mask + key_bias
    return Masks(causal, key_mask, mask)


def _read(mask: BaseMask, name: str) -> tuple[Tensor, Tensor | None]:
    try:
        return mask._read_matrices()
    except MaskError as error:
        raise MaskError(f"{name} cannot be applied: {error}") from None


def _refuse_bias(bias: Tensor, name: str, attention: object) -> None:
    """Passes only a matrix of 0 and −inf, which a compiled graph cannot tell from a bias."""
    refuser = "this attention" if attention is None else type(attention).__name__
    require(
        not bias.requires_grad and ((bias == 0) | (bias == -torch.inf)).all(),
        f"{name} holds a bias or weights, which {refuser} cannot apply here. Full, local, "
        "exact-topk, reformer and aft-full attention can, on whole sequences in one process.",
    )


def _is_triangle_by_structure(mask: BaseMask) -> bool:
    return isinstance(mask, LengthMask) and mask._held_lengths is None and mask._is_structure()


def _is_readable(structure: BaseMask) -> bool:
    """Whether a mask that is still its structure can answer `all_ones` and the like at no cost."""
    held = structure._given_pattern if isinstance(structure, FullMask) else structure._held_lengths
    return held is None or can_read(held)


def _check_causal(mask: BaseMask, attention: object) -> None:
    """For types that are causal whatever the mask: it must say the same, or have been left out."""
    if (mask._unspecified and mask._allows_all()) or _is_triangle_by_structure(mask):
        return
    holds: Tensor | bool
    if isinstance(mask, LengthMask) and mask._is_structure():
        holds = mask._rows_make_a_triangle()
    elif mask._is_structure() and _is_readable(mask):
        holds = mask._is_lower_triangular()
    else:
        allowed, bias = _read(mask, "attn_mask")
        if bias is not None:
            _refuse_bias(bias, "attn_mask", attention)
        holds = allowed.all() | is_triangle(allowed) if mask._unspecified else is_triangle(allowed)
    require(
        holds,
        "attn_mask is not lower triangular, but this attention is causal. "
        "Pass a TriangularCausalMask or None. For padding, use length_mask.",
    )


def _pattern(
    mask: BaseMask, queries: Tensor, keys: Tensor, adds_bias: bool, attention: object
) -> tuple[bool, Tensor | None]:
    """The `causal` and `mask` that say what an attention mask does."""
    batch, length, heads, _ = queries.shape
    sizes = batch, heads, length, keys.shape[1]
    allowed = bias = None
    if mask._is_structure():
        shape = mask.shape
    else:
        allowed, bias = _read(mask, "attn_mask")
        if bias is not None and not adds_bias:
            _refuse_bias(bias, "attn_mask", attention)
            bias = None
        if allowed.dim() == 3 and allowed.shape[0] == heads > 1 and mask.bool_matrix.dim() == 2:
            allowed, bias = _per_head(allowed, bias, batch)
        shape = allowed.shape
    is_exact = len(shape) == 2 and shape[0] == length and shape[1] == keys.shape[1]
    if is_exact and _is_triangle_by_structure(mask):
        return bool(length > 1), None
    misfit = _misfit(shape, *sizes)
    causal = False
    # Looking for structure in the values is only a saving, unless the size is wrong.
    if misfit or (_is_readable(mask) if allowed is None else can_read(allowed)):
        if mask._is_all_ones() if allowed is None else is_full(allowed, bias):
            return False, None
        if is_exact and length > 1:
            causal = mask._is_lower_triangular() if allowed is None else bool(is_triangle(allowed))
        if causal and bias is None:
            return True, None
    if misfit:
        raise MaskError(f"attn_mask is {tuple(shape)}, but {misfit}")
    if bias is None:
        bias = _read(mask, "attn_mask")[0] if allowed is None else allowed
    matrix = torch.atleast_2d(sent(bias, queries.device))
    return causal, matrix[:, None] if matrix.dim() == 3 else matrix


def _per_head(allowed: Tensor, bias: Tensor | None, batch: int) -> tuple[Tensor, Tensor | None]:
    """Programs for Idiap's library give a 2-D mask an (H, L, S) additive_matrix."""
    if batch == allowed.shape[0]:
        raise MaskError(
            f"attn_mask has a bias of {tuple(allowed.shape)}, which could be per sample or per "
            "head. Make it (N, 1, L, S) or (1, H, L, S)."
        )
    return allowed[None], None if bias is None else bias[None]


def _fills(lengths: MaskLike, sequence: Tensor) -> bool:
    """Whether it is cheap to see that a mask pads nothing in an (N, L, ...) sequence."""
    if not isinstance(lengths, LengthMask):
        return lengths is None or (isinstance(lengths, BaseMask) and lengths._allows_all())
    rows = lengths._held_lengths
    return (
        rows is not None
        and ordinary(rows)
        and rows.shape == sequence.shape[:1]
        and lengths._current_width() == sequence.shape[1]
        and min(rows.tolist(), default=0) >= sequence.shape[1]
        and lengths._is_structure()
    )


def _misfit(shape: torch.Size, batch: int, heads: int, queries: int, keys: int) -> str | None:
    """Why an attention mask of this shape does not broadcast, if it does not."""
    if len(shape) > 4:
        return "must be (L, S), (N, L, S) or (N, H, L, S)."
    axes = [(batch, "samples"), (heads, "heads"), (queries, "queries"), (keys, "keys")]
    if len(shape) == 3:
        del axes[1]
    for size, (expected, what) in paired_axes(shape, axes):
        if size != expected and size != 1:
            advice = " For padding, pass it as length_mask." if len(shape) == 2 else ""
            return f"there are {expected} {what}.{advice}"
    return None


def padding_mask(lengths: MaskLike, sequence: Tensor, name: str) -> Tensor | None:
    """The real positions of `padding_and_bias`, for a caller that cannot apply a bias."""
    real, bias = padding_and_bias(lengths, sequence, name)
    if bias is not None:
        _refuse_bias(bias, name, None)
    return real


def padding_and_bias(
    lengths: MaskLike, sequence: Tensor, name: str
) -> tuple[Tensor | None, Tensor | None]:
    """Bool (N, L), True at the real positions of an (N, L, ...) sequence, and their bias (N, L).

    The first is None if all are known to be real, and the second if there is no bias. One row
    serves the whole batch. A LengthMask narrower than the sequence blocks the rest.
    """
    if lengths is None:
        return None, None
    mask = as_mask(lengths, name)
    if mask._allows_all():
        return None, None
    batch, length = sequence.shape[:2]
    bias = None
    if isinstance(mask, LengthMask) and mask._is_structure():
        rows, width = mask._current_lengths(), mask._current_width()
        real = prefixes(rows, width)
    else:
        real, bias = _read(mask, name)
    shape = real.shape
    is_narrow = isinstance(mask, LengthMask) and len(shape) == 2 and shape[1] < length
    fits = len(shape) == 2 and (shape[0] == batch or shape[0] == 1)
    if not (fits and (is_narrow or shape[1] == length)):
        if not is_narrow and is_full(real, bias):
            return None, None
        raise MaskError(
            f"{name} is {tuple(shape)}, but there are {batch} sequences of length {length}. "
            f"It must be ({batch}, {length})."
        )

    def fitted(matrix: Tensor) -> Tensor:
        matrix = torch.nn.functional.pad(matrix, (0, length - shape[1])) if is_narrow else matrix
        return sent(matrix, sequence.device).expand(batch, length)

    return fitted(real), None if bias is None else fitted(bias.where(real, 0))


def with_tame_padding(sequence: Tensor, lengths: MaskLike) -> Tensor:
    """An (N, L, ...) sequence whose padded rows can be computed on without harm to gradients.

    A row of NaN gives NaN gradients to all that it reads, even if no loss depends on it.
    """
    if not torch.is_grad_enabled() or _fills(lengths, sequence) or is_tame(sequence):
        return sequence
    try:
        real = padding_and_bias(lengths, sequence, "query_lengths")[0]
    except MaskError:  # It is for those who need the mask to complain.
        return sequence
    return tamed(sequence, real)


def as_mask(mask: Any, name: str, floats: bool = False) -> BaseMask:
    """A mask object for one, for a bare tensor, or for an object with some of the matrices."""
    if isinstance(mask, BaseMask):
        return mask
    if isinstance(mask, Tensor):
        if mask.dtype == torch.bool:
            return FullMask(mask)
        if floats and mask.is_floating_point():
            return _BiasMask(mask)
    elif (copy := _copy_of_foreign(mask)) is not None:
        return copy
    came = f"a {mask.dtype} tensor" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
    bias = ", a float tensor (added to the scores)" if floats else ""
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


def mask_or_all(
    mask: MaskLike, name: str, rows: int, sequence: Tensor, floats: bool = False
) -> BaseMask:
    """A mask object; if there is none, all True over `rows` and an (N, L, ...) sequence."""
    if mask is None:
        return FullMask(rows, sequence.shape[1], device=sequence.device)
    return as_mask(mask, name, floats) if isinstance(mask, Tensor) else mask


def mask_or_unspecified(mask: MaskLike, name: str, queries: Tensor, keys: Tensor) -> BaseMask:
    """An attention mask object; if there is none, one that remembers having been left out."""
    if mask is None:
        return _UnspecifiedMask(queries.shape[1], keys.shape[1], device=queries.device)
    return as_mask(mask, name, floats=True) if isinstance(mask, Tensor) else mask


def is_unspecified(attn_mask: MaskLike) -> bool:
    """Whether the caller left the attention mask out. A layer may have edited it since."""
    return attn_mask is None or (isinstance(attn_mask, BaseMask) and attn_mask._unspecified)


def is_triangular(attn_mask: MaskLike) -> bool:
    """Whether an attention mask was given and is lower triangular, whatever its size."""
    if attn_mask is None:
        return False
    mask = as_mask(attn_mask, "attn_mask", floats=True)
    if mask._is_structure():
        return not mask._unspecified and mask._is_lower_triangular()
    return bool(is_triangle(_read(mask, "attn_mask")[0]))


def allows_everything(attn_mask: MaskLike, attention: object) -> Tensor | bool:
    """Whether an attention mask is all True, whatever its size. A bias is refused."""
    if attn_mask is None:
        return True
    mask = as_mask(attn_mask, "attn_mask", floats=True)
    if mask._is_structure() and _is_readable(mask):
        return mask._is_all_ones()
    allowed, bias = _read(mask, "attn_mask")
    if bias is not None:
        _refuse_bias(bias, "attn_mask", attention)
    return allowed.all()


def rename_arguments(error: Exception, **names: str) -> None:
    """Rewrites an error from a call further down, to name the arguments that the user wrote."""
    if len(error.args) == 1 and isinstance(error.args[0], str):
        arguments = r"\b(?:attn_mask|length_mask|(?:query|key)_lengths)\b|^\w+(?= is )"
        error.args = (re.sub(arguments, lambda word: names.get(word[0], word[0]), error.args[0]),)
