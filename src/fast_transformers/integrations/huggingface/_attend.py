"""Running one of our attentions under a Pattern."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout, pad

from ..._accelerate.huggingface.masks import simplified
from ..._masks.pattern import Pattern, boundaries, combined
from ..._support.values import MaskError
from ...events import AttentionEvent
from ...functional import softmax_attention
from ...functional.checks import fold_scale
from ...functional.softmax import softmax_weights
from ...functional.weights import repeat_heads, weighted_values
from ...masking import BaseMask, FullMask, TriangularCausalMask


class Scores(NamedTuple):
    """What the model does to q·k, in this order."""

    scale: float | None
    softcap: float | None
    bias: Tensor | None
    sinks: Tensor | None


def attend(
    attention: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    scores: Scores,
    wants_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """(N,L,H,D) from q (N,L,H,E), k (N,S,G,E) and v (N,S,G,D), and if wanted weights (N,H,L,S)."""
    exact = getattr(attention, "exact_softmax", False)
    needs_exact = wants_weights or scores.softcap is not None or scores.sinks is not None
    if needs_exact and not exact:
        what = "the attention weights" if wants_weights else "a soft cap or attention sinks"
        raise ValueError(
            f'The model asks for {what}, which only "full", "local" and "block-sparse" can give it.'
        )
    # Only the module's own forward tells listeners of its weights.
    exact = exact and (
        needs_exact or not attention.event_dispatcher._wants(AttentionEvent, attention)
    )
    scale, bias, slots = scores.scale, scores.bias, k.shape[1]
    has_blocks = exact and hasattr(attention, "n_blocks")
    if not exact or attention.window() is not None or has_blocks:
        pattern = simplified(pattern, q.shape[1], k.shape[1], bands=has_blocks)
    mask = combined(pattern.mask, bias)
    # A static cache is longer than what has been written to it.
    keys = pattern.offset + q.shape[1] if pattern.causal else k.shape[1]
    k, v = k[:, :keys], v[:, :keys]
    pattern = pattern._replace(
        mask=None if mask is None else mask[..., :keys],
        key_mask=None
        if pattern.key_mask is None
        else pattern.key_mask[:, :keys].expand(k.shape[:2]),
    )

    if exact:
        y, weights = _exact(attention, q, k, v, pattern, scores, wants_weights)
        return y, None if weights is None else pad(weights, (0, slots - k.shape[1]))
    if mask is not None and mask.is_floating_point():
        raise ValueError(
            "The model adds a position bias or a float mask to its scores, "
            'which only "full", "local" and "block-sparse" attention can do.'
        )
    # Attentions assume 1/√E, so the queries carry any other scale.
    if scale is not None and not math.isclose(factor := scale * math.sqrt(q.shape[3]), 1):
        q = q * factor
    if not getattr(attention, "grouped_heads", False):
        k, v = repeat_heads(k, q.shape[2]), repeat_heads(v, q.shape[2])
    if pattern.starts is None:
        return _general(attention, q, k, v, pattern), None
    return _one_by_one(attention, q, k, v, pattern, pattern.starts), None


def _exact(
    attention: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    scores: Scores,
    wants_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """The softmax kernel takes every part of a pattern as it is."""
    window, key_mask, mask, limits = pattern.window, pattern.key_mask, pattern.mask, None
    model_options = {"softcap": scores.softcap, "sinks": scores.sinks}
    options = model_options | attention._score_options(q)
    if (own := options.pop("window")) is not None:
        if q.shape[1] != k.shape[1] and not pattern.causal:
            raise ValueError(
                f"There are {q.shape[1]} queries for {k.shape[1]} keys and no causal order, so a "
                "local window has no place. Use it in self attention, without a 4-D mask."
            )
        window = own if window is None else (min(own[0], window[0]), min(own[1], window[1]))
    if window is not None:  # The model's own window has chosen this layer's keys.
        options.pop("blocks", None)
    shape = *q.shape[:3], v.shape[3]
    if pattern.starts is not None and mask is None and not wants_weights:
        q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
        key_mask = None if key_mask is None else key_mask.reshape(1, -1)
        limits = boundaries(pattern.starts)
    elif pattern.starts is not None:
        same = Pattern(starts=pattern.starts).matrix(q.shape[1], k.shape[1], q.device)
        mask = combined(mask, same)
    temperature = attention._temperature(q)
    q, scale = fold_scale(q, scores.scale if temperature is None else temperature)
    options |= {"causal": pattern.causal, "window": window, "offset": pattern.offset}
    options |= {"key_mask": key_mask, "mask": mask, "scale": scale}
    rate = attention._dropout_rate
    if wants_weights:
        weights = dropout(softmax_weights(q, k, **options), rate)
        return weighted_values(weights, v, key_mask), weights
    return softmax_attention(q, k, v, dropout=rate, cu_seqlens=limits, **options).view(shape), None


def _one_by_one(
    attention: Any, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, starts: Tensor
) -> Tensor:
    """Packed sequences, each in a call of its own."""
    outputs = []
    for row in range(q.shape[0]):
        for start, end in pairwise(boundaries(starts[row]).tolist()):
            sample, span = slice(row, row + 1), slice(start, end)
            part = pattern
            if pattern.key_mask is not None:
                part = part._replace(key_mask=pattern.key_mask[sample, span])
            if pattern.mask is not None:
                mask = pattern.mask.expand(q.shape[0], -1, q.shape[1], k.shape[1])
                part = part._replace(mask=mask[sample, :, span, span])
            at = sample, span
            outputs.append(_general(attention, q[at], k[at], v[at], part))
    return torch.cat(outputs, 1).view(*q.shape[:3], v.shape[3])


def _general(attention: Any, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> Tensor:
    """Any attention, through the six arguments that they all take."""
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    real_keys = FullMask(batch, keys, device=q.device)
    real_queries = None
    if pattern.key_mask is not None:
        real_keys = FullMask(pattern.key_mask)
        real_queries = pattern.key_mask[:, keys - queries :] if pattern.own_keys else None

    # Attentions put query i at key i, so blank queries fill the places of cached tokens. Top-k
    # has no use for places, and reformer, which makes its keys from the queries, must refuse.
    positional = getattr(attention, "positional", True)
    if pattern.causal and pattern.offset and pattern.mask is None and positional:
        if real_queries is None:
            real_queries = q.new_ones(batch, queries, dtype=torch.bool)
        real_queries = pad(real_queries, (pattern.offset, 0))
        q, pattern = pad(q, (0, 0, 0, 0, pattern.offset, 0)), pattern._replace(offset=0)

    query_lengths = FullMask(batch, q.shape[1], device=q.device)
    if real_queries is not None:
        query_lengths = FullMask(real_queries)
    attn_mask = _attn_mask(pattern, q.shape[1], keys, q.device)
    try:
        output: Tensor = attention(q, k, v, attn_mask, query_lengths, real_keys)
    except MaskError as error:
        # The type speaks of an attn_mask, which the user never wrote.
        if (limit := _limit_on_keys(pattern, keys)) is None:
            raise
        raise MaskError(
            f"The model has {limit}, which {type(attention).__name__} cannot apply. Choose "
            '"full" or "local", which keep it.'
        ) from error
    return output[:, q.shape[1] - queries :].contiguous()


def _limit_on_keys(pattern: Pattern, keys: int) -> str | None:
    """In words, what hides keys besides causality and padding."""
    if pattern.window is not None and not (pattern.causal and pattern.window[0] >= keys - 1):
        behind, ahead = pattern.window
        size = behind + 1 + (0 if pattern.causal else ahead)
        return f"a sliding window of {size} tokens"
    if pattern.mask is not None:
        return "a mask that hides more than later tokens and padding, as a window or chunks do"
    return None


def _attn_mask(pattern: Pattern, queries: int, keys: int, device: torch.device) -> BaseMask:
    if _limit_on_keys(pattern, keys) is None:
        if not pattern.causal:
            return FullMask(queries, keys, device=device)
        if queries == keys:
            return TriangularCausalMask(keys, device=device)
    matrix = Pattern(*pattern[:3]).matrix(queries, keys, device)
    matrix = matrix if pattern.mask is None else matrix & pattern.mask
    return FullMask(matrix[0, 0] if matrix.shape[:2] == (1, 1) else matrix)
