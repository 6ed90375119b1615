"""Attention whose mask hides the padding from every real query, and so does not need it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._masks.pattern import Pattern, as_bools, find_pattern
from ...functional import softmax_attention
from ...functional.sdpa import heads_first
from ._forms import Rows, Tokens, leaves, unexpanded
from ._views import view


def lowest(dtype: torch.dtype) -> float:
    """An additive mask hides a score at or below this. Some models' −10,000 may not be enough."""
    return max(torch.finfo(dtype).min, -1e30) if dtype.is_floating_point else -1e30


def _sdpa(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """q, k and v are (N, H, L, E)."""
    if not all(len(x.shape) == 4 for x in (query, key, value)) or isinstance(attn_mask, Rows):
        return None
    q, k, v = map(_swap_heads, (query, key, value))
    if q.shape[2] == k.shape[2] or options.get("enable_gqa"):
        named = {"dropout": dropout_p, "scale": options.get("scale")}
        named["int8"] = options.get("int8", False)
        if (y := _packed(q, k, v, is_causal, None, attn_mask, named)) is not None:
            return _swap_heads(y)

    def in_full(*tensors: Tensor) -> Tensor:
        q, k, v = map(_swap_heads, tensors)
        y = heads_first(q, k, v, attn_mask, dropout_p, is_causal, **options)
        return y.transpose(1, 2)

    y = _filled(in_full, q, k, v, is_causal, None, attn_mask)
    return None if y is None else _swap_heads(y)


def _swap_heads(x: Any) -> Any:
    return view(Tensor.transpose, (x, 1, 2), {}) if isinstance(x, Rows) else x.transpose(1, 2)


def _attend(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    key_mask: Any = None,
    mask: Any = None,
    **options: Any,
) -> Any:
    """`softmax_attention`, with options that do not depend on positions."""
    if leaves(Rows, (key_mask, mask, options)):
        return None
    if (y := _packed(q, k, v, causal, key_mask, mask, options)) is not None:
        return y

    def in_full(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return softmax_attention(q, k, v, causal=causal, key_mask=key_mask, mask=mask, **options)

    return _filled(in_full, q, k, v, causal, key_mask, mask)


RULES: dict[str, Callable[..., Any]] = {"scaled_dot_product_attention": _sdpa, "attend": _attend}


def _is_sequence(x: Rows) -> bool:
    """Whether it is (N, L, H, E), with the batch's own N and L."""
    batch = len(x.tokens.real)
    return x.rank == 4 and x.axes == x.tokens.usual_axes() and (batch > 1 or x.data.shape[1] == 1)


def _packed(
    q: Any, k: Any, v: Any, causal: bool, key_mask: Any, mask: Any, options: dict[str, Any]
) -> Rows | None:
    """Self attention that hides just the padding is that of the real tokens, end to end."""
    if not all(isinstance(x, Rows) and x.tokens is q.tokens and _is_sequence(x) for x in (q, k, v)):
        return None
    tokens = q.tokens
    if (pattern := tokens.once(_pattern_of_real_tokens, tokens, causal, key_mask, mask)) is None:
        return None
    is_alone = len(tokens.real) == 1
    rows = q
    q, k, v = (x.data.transpose(0, 1) if is_alone else x.data[None] for x in (q, k, v))
    options = options | {"causal": pattern.causal, "window": pattern.window}
    y = softmax_attention(q, k, v, cu_seqlens=tokens.cu_seqlens, **options)
    return rows.holding(y[0, :, None] if is_alone else y[0])  # type: ignore[no-any-return]


def _pattern_of_real_tokens(
    tokens: Tokens, causal: bool, key_mask: Tensor | None, mask: Tensor | None
) -> Pattern | None:
    real, pattern = tokens.real, Pattern()
    if mask is not None:
        if unexpanded(mask).shape[-3:-2] > (1,):  # A bias for each head.
            return None
        batch, length = real.shape
        allowed = as_bools(unexpanded(mask), lowest(mask.dtype))[(None,) * (4 - mask.dim())]
        if (found := find_pattern(allowed.expand(batch, -1, length, length))) is None:
            return None
        pattern = found
    causal, seen = causal or pattern.causal, torch.ones_like(real)
    for shown in key_mask, pattern.key_mask:
        seen = seen if shown is None else seen & shown
    if causal:  # No real query sees the padding at the end.
        seen = seen & (real.flip(1).cumsum(1).flip(1) > 0)
    if not torch.equal(seen, real) or pattern.starts is not None:
        return None
    return None if pattern.window and tokens.has_holes else Pattern(causal, window=pattern.window)


def _filled(
    function: Callable[..., Tensor], q: Any, k: Any, v: Any, causal: bool, key_mask: Any, mask: Any
) -> Any:
    """Any other attention, such as T5's or that to a memory, runs with zeros for padding."""
    if not all(_is_sequence(x) for x in (q, k, v) if isinstance(x, Rows)):
        return None
    queries, is_lower = (
        q.tokens if isinstance(q, Rows) else None,
        causal and q.shape[1] == k.shape[1],
    )
    for keys in {x.tokens for x in (k, v) if isinstance(x, Rows)}:
        if not keys.once(_hides_padding, keys, queries, is_lower, key_mask, mask):
            return None
        keys.scores += 0 if mask is None else unexpanded(mask).numel()
    y = function(*(x.filled() if isinstance(x, Rows) else x for x in (q, k, v)))
    return y if queries is None else q.holding(queries.take(y, q.axes))


def _hides_padding(
    keys: Tokens, queries: Tokens | None, causal: bool, key_mask: Tensor | None, mask: Tensor | None
) -> bool:
    length = keys.real.shape[1]
    seen = Pattern(causal, key_mask=key_mask).matrix(
        length if causal else 1, length, keys.real.device
    )
    if mask is not None:
        mask = unexpanded(mask.detach())
        seen = seen & (mask if mask.dtype == torch.bool else ~(mask <= lowest(mask.dtype)))
    marks = seen.view(torch.uint8)  # Its `amax` is quicker than `any`.
    leaks = (marks * ~keys.real[:, None, None]).amax(3).bool()
    if mask is not None and mask.is_floating_point():  # Finite scores that all hide, hide nothing.
        leaks = leaks | ~marks.amax(3).bool()
    return not (leaks if queries is None else leaks & queries.real[:, None]).any()
