"""From the masks that users pass to the `causal`, `key_mask` and `mask` of the functional layer."""

import re
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._support.devices import sent
from .._support.values import MaskError, can_read, require
from ..masking import BaseMask
from .lengths import padding_and_bias, pads_nothing
from .objects import MaskLike, is_unspecified, read, without_bias
from .pattern import combined
from .reading import Reading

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
    if not pads_nothing(key_lengths, keys):
        refuser = attention if biases == "none" else False
        key_mask, key_bias = padding_and_bias(key_lengths, keys, "key_lengths", refuser)
    if attn_mask is not None:
        found = read(attn_mask, "attn_mask")
        found = without_bias(found, "attn_mask", attention) if causal or biases != "any" else found
        if not causal:
            causal, mask = _pattern(attn_mask, found, queries, keys)
        elif not (is_unspecified(attn_mask) and found.kind == "all"):
            require(
                found.is_triangle() | (found.is_full() if is_unspecified(attn_mask) else False),
                "attn_mask is not lower triangular, but this attention is causal. "
                "Pass a TriangularCausalMask or None. For padding, use length_mask.",
            )
    if key_bias is not None:
        mask = combined(mask, key_bias[:, None, None])
    return Masks(causal, key_mask, mask)


def _pattern(
    given: MaskLike, found: Reading, queries: Tensor, keys: Tensor
) -> tuple[bool, Tensor | None]:
    """The `causal` and `mask` that say what an attention mask does."""
    if found.kind == "all" and found.bias is None:
        return False, None
    batch, length, heads, _ = queries.shape
    shape, sizes = tuple(found.shape), (batch, heads, length, keys.shape[1])
    # Programs for the original give a 2-D mask an (H, L, S) additive_matrix.
    is_per_head = (
        len(shape) == 3
        and shape[0] == heads > 1
        and isinstance(given, BaseMask)
        and len(given.shape) == 2
    )
    if is_per_head and batch == heads:
        raise MaskError(
            f"attn_mask has a bias of {shape}, which could be per sample or per head. "
            "Make it (N, 1, L, S) or (1, H, L, S)."
        )
    misfit = _misfit((1, *shape) if is_per_head else shape, *sizes)
    values = found.lengths if found.allowed is None else found.allowed
    causal = False
    # Looking for structure in the values is only a saving, unless the size is wrong.
    if misfit or values is None or can_read(values):
        is_exact = len(shape) == 2 and shape[0] == length and shape[1] == keys.shape[1]
        causal = is_exact and bool(length > 1) and bool(found.is_triangle())
        if found.has_no_bias() and (causal or found.is_full()):
            return causal, None
    if misfit:
        raise MaskError(f"attn_mask is {shape}, but {misfit}")
    matrix = found.matrix() if found.bias is None else found.bias
    matrix = torch.atleast_2d(sent(matrix, queries.device))
    return causal, matrix.unsqueeze(0 if is_per_head else 1) if matrix.dim() == 3 else matrix


def _misfit(shape: tuple[int, ...], batch: int, heads: int, queries: int, keys: int) -> str | None:
    """Why an attention mask of this shape does not broadcast, if it does not."""
    if len(shape) > 4:
        return "must be (L, S), (N, L, S) or (N, H, L, S)."
    axes = [(batch, "samples"), (heads, "heads"), (queries, "queries"), (keys, "keys")]
    if len(shape) == 3:
        del axes[1]
    for axis in range(-1, -len(shape) - 1, -1):
        expected, what = axes[axis]
        if shape[axis] != expected and shape[axis] != 1:
            advice = " For padding, pass it as length_mask." if len(shape) == 2 else ""
            return f"there are {expected} {what}.{advice}"
    return None


def is_triangular(attn_mask: MaskLike) -> bool:
    """Whether an attention mask was given and is lower triangular, whatever its size."""
    found = None if attn_mask is None else read(attn_mask, "attn_mask")
    if found is None or (is_unspecified(attn_mask) and found.kind == "all"):
        return False
    return bool(found.is_triangle())


def allows_everything(attn_mask: MaskLike, attention: object) -> Tensor | bool:
    """Whether an attention mask is all True, whatever its size. A bias is refused."""
    if attn_mask is None:
        return True
    return without_bias(read(attn_mask, "attn_mask"), "attn_mask", attention).is_full()


def rename_arguments(error: Exception, **names: str) -> None:
    """Rewrites an error from a call further down, to name the arguments that the user wrote."""
    if len(error.args) == 1 and isinstance(error.args[0], str):
        arguments = r"\b(?:attn_mask|length_mask|(?:query|key)_lengths)\b|^\w+(?= is )"
        error.args = (re.sub(arguments, lambda word: names.get(word[0], word[0]), error.args[0]),)
