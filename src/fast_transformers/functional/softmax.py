"""Softmax attention over all keys, a window of keys, or listed keys."""

from numbers import Integral
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .. import _operators
from .._replay.functions import replayable
from .._support.torch_internals.tensors import recorded, unobserved
from ..backends import calls, portable
from . import checks, fused
from .block_steps import Summarized
from .blocks import with_blocks
from .int8 import is_cache, readable

_FAR = 1 << 40  # Beyond any sequence, yet safe to add to a position.
_LARGEST_FLOAT32_SCALE = 2.0**100  # It leaves room for products of up to 2²⁸.
_HIDING = -9e3  # Older models add −10,000 to the scores of padding, beside their other biases.
_ALWAYS_HIDING = -1e8  # Beside this, float32 keeps nothing of a score.
_HALVES = (torch.bfloat16, torch.float16)


def _position(name: str, value: Any) -> Any:
    if isinstance(value, (int, Integral)):
        return int(value) if not torch.compiler.is_compiling() else value
    if isinstance(value, torch.SymInt):
        return value
    raise TypeError(f"{name} must be made of integers, but holds {value!r}.")


def _near(position: Any) -> Any:
    if torch.compiler.is_compiling() or isinstance(position, torch.SymInt):
        return position
    return max(-_FAR, min(position, _FAR))


def _reach(causal: bool, window: tuple[int, int] | None, offset: int) -> tuple[Any, Any]:
    """Query i sees keys i + first to i + last. None is no limit."""
    checks.check_flags(causal=causal)
    offset = _position("offset", offset)
    if window is None:
        return None, _near(offset) if causal else None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}, but must be a pair (left, right).")
    left, right = _position("window", window[0]), _position("window", window[1])
    if left < 0 or right < 0:
        raise ValueError(f"window is {window!r}, but neither side may be negative.")
    return _near(offset - left), _near(offset if causal else offset + right)


def _call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    reach: tuple[int | None, int | None],
    key_mask: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    dropout: float = 0.0,
    cu_seqlens: Tensor | None = None,
    *,
    offset: int = 0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi: Tensor | None = None,
    return_lse: bool = False,
) -> calls.Softmax:
    q, k, v = checks.checked_qkv(q, k, v)
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout is {dropout}, but must be a probability between 0 and 1.")
    seed = torch.randint(2**31 - 1, (), dtype=torch.int32, device=q.device) if dropout else None
    mask, scale = checks.checked_mask(mask, q, k), checks.checked_scale(scale, q)
    calls.check_scale(scale)
    checks.check_flags(return_lse=return_lse)
    sinks = checks.checked_per_head("sinks", sinks, q)
    keep_wide = q.dtype in _HALVES and q.is_cpu
    return calls.Softmax(
        q=q,
        k=k,
        v=v,
        mask=mask,
        sinks=sinks,
        alibi=checks.checked_alibi(alibi, q),
        distance_bias=None,
        key_mask=checks.checked_key_mask(key_mask, k),
        cu_seqlens=checks.checked_cu_seqlens(cu_seqlens, q, k),
        groups=None,
        indices=None,
        seed=seed,
        first=reach[0],
        last=reach[1],
        scale=scale,
        dropout=float(dropout),
        self_bias=0.0,
        softcap=checks.checked_softcap(softcap),
        offset=0 if alibi is None else _near(_position("offset", offset)),
        return_lse=bool(return_lse),
        keep_wide=keep_wide and recorded(q, k, v, mask, sinks),
    )


def _with_distance_bias(call: calls.Softmax, table: Tensor, offset: int) -> calls.Softmax:
    """No kernel has the table's gradient, nor takes it on a GPU. There it joins the mask."""
    table = checks.checked_distance_bias(table, call.q)
    if table.is_cpu and not recorded(table):
        return call._replace(distance_bias=table, offset=_near(offset))
    radius, device = table.shape[1] // 2, table.device
    queries = torch.arange(call.q.shape[1], device=device) + _near(offset)
    distances = torch.arange(call.k.shape[1], device=device) - queries[:, None]
    bias, mask = table[None, :, distances.clamp(-radius, radius) + radius], call.mask
    if mask is not None:
        bias = bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    return call._replace(mask=bias)


def _needs_derivative(x: object) -> bool:
    if not isinstance(x, Tensor):
        return False
    return recorded(x) or torch.autograd.forward_ad.unpack_dual(x).tangent is not None


def _hidden_as_padding(call: calls.Softmax, has_other_options: bool) -> calls.Softmax:
    """Keys that the mask hides from all queries become padding, and have no say in any rounding."""
    if (mask := call.mask) is None or not mask.numel():
        return call
    seen = mask.amax((1, 2))
    if seen.is_floating_point():
        hidden = seen <= max(_ALWAYS_HIDING, torch.finfo(seen.dtype).min)
        limits = call.first, call.last, call.key_mask, call.cu_seqlens, call.alibi
        # A row's highest entry is a yardstick only if its query is sure to see that key.
        if not has_other_options and all(x is None for x in limits):
            hidden = hidden | (seen - mask.amax(3).amin((1, 2))[:, None] <= _HIDING)
        seen = ~hidden
    seen = seen.expand(call.k.shape[:2]) if call.key_mask is None else seen & call.key_mask
    return call._replace(key_mask=seen)


def _in_bytes(call: calls.Softmax) -> calls.Softmax:
    return call._replace(int8=bool(call.q.shape[3] and call.v.shape[3]))


def _in_range(call: calls.Softmax) -> calls.Softmax:
    """The call, in float64 if its scale would overflow the scores."""
    if abs(call.scale) <= _LARGEST_FLOAT32_SCALE:
        return call
    floats = {
        name: x.double()
        for name, x in zip(call._fields, call, strict=True)
        if isinstance(x, Tensor) and x.is_floating_point()
    }
    return call._replace(**floats, keep_wide=False)  # type: ignore[arg-type]


def _attend(call: calls.Softmax) -> tuple[Tensor, Tensor]:
    """The output and the lse."""
    widened = _in_range(call)
    output, lse = _operators.softmax(widened)[:2]
    if widened.q is call.q:
        return output, lse
    return output.to(call.q.dtype), lse.to(calls.accumulation_dtype(call.q.dtype))


def _suits_sdpa(call: calls.Softmax) -> bool:
    """True for the plain dense calls that no kernel of ours serves."""
    q, k, v = call[:3]
    if not q.is_cpu:
        return fused.serves(call)
    # On a CPU its fused form has no second derivative, no dropout and one width.
    if q.dtype != torch.float64 or call.dropout or not fused.is_plain(call):
        return False
    _, keys, _, width = v.shape
    # With fewer keys than fill a vector, it takes a row of NaN scores for an empty one.
    fits = q.numel() > 0 and q.shape[3] == width and keys >= 16
    return unobserved(q, k, v) and fits


@overload
def softmax_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = ..., **options: Any
) -> Tensor: ...
@overload
def softmax_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@replayable  # type: ignore[misc]
def softmax_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    offset: int = 0,
    key_mask: Tensor | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    cu_seqlens: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi: Tensor | None = None,
    distance_bias: Tensor | None = None,
    blocks: tuple[int, int] | Summarized | None = None,
    int8: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """y_i = Σ_j softmax_j(scale · q_i·k_j) v_j, over the keys j that every argument allows.

    Nothing of size L×S is stored. With three queries and four keys:

        causal       causal, offset=1    window=(1, 1)
        1 . . .      1 1 . .             1 1 . .
        1 1 . .      1 1 1 .             1 1 1 .
        1 1 1 .      1 1 1 1             . 1 1 1

    Args:
        q: (N,L,H,E).
        k: (N,S,G,E).
        v: (N,S,G,D).
        causal: Allow j ≤ p, where p = i + offset.
        window: (left, right). Allow p − left ≤ j ≤ p + right.
        offset: The key position of the first query. Decoding with a cache passes S − L.
        key_mask: Bool (N,S), True for a real key. Padded keys and values are never read.
        mask: 2-D or 4-D, broadcasting to (N,H,L,S). Bool: True may attend. Float: added to the
            scores, and differentiable.
        scale: Any finite number; 1/√E by default.
        dropout: The chance that a normalised weight is dropped. Follows `torch.manual_seed`.
        cu_seqlens: Int boundaries [0, ..., L] of sequences packed along L, with N = 1.
        softcap: c > 0. A scaled score s becomes c · tanh(s / c), before anything is added to it.
        sinks: (H,), differentiable. One more score per head, which joins the denominator and has
            no value.
        alibi: Slopes (H,). Adds −slope · |p − j| to the scores.
        distance_bias: (H,2R+1), differentiable. Adds [h, R + clamp(j − p, −R, R)] to the scores.
        blocks: (block_size, n_blocks). Allow only the keys that BlockSparseAttention would.
        int8: Round the factors of both products to bytes. It is for inference, and has no gradient.
        return_lse: Also return the logarithm of the denominator, which is differentiable. It is
            −∞ for a query with no key and no sink.

    Returns:
        y (N,L,H,D), contiguous; or (y, lse), with lse (N,L,H) in float32 (float64 for float64).
    """
    reach, rounded, given = _reach(causal, window, offset), None, (k, v)
    checks.check_flags(int8=int8)
    if int8 and any(map(_needs_derivative, (q, k, v, mask, sinks, distance_bias))):
        raise RuntimeError(
            "int8=True is for inference, but an input requires a gradient. Call it under "
            "torch.no_grad(), or leave int8 off."
        )
    if is_cache(k) and is_cache(v):
        int8 = int8 and k.dtype is v.dtype is torch.int8  # Rows of 16 bits multiply in floats.
        k, v, rounded = readable(q, k, v, mask, sinks, distance_bias, scale=scale)
    call = _call(
        q, k, v, reach, key_mask, mask, scale, dropout, cu_seqlens,
        offset=offset, softcap=softcap, sinks=sinks, alibi=alibi, return_lse=return_lse,
    )  # fmt: skip
    call = call if rounded is None else call._replace(k=rounded[0], v=rounded[1])
    if int8:
        call = _in_bytes(_hidden_as_padding(call, blocks is not None or distance_bias is not None))
    if isinstance(blocks, Summarized):
        is_usual = distance_bias is None and abs(call.scale) <= _LARGEST_FLOAT32_SCALE
        if is_usual and not recorded(call.v, sinks):
            output, lse = blocks.attend(call)
            return (output, lse) if return_lse else output
        blocks = blocks[:2]
    call = call if blocks is None else with_blocks(call, blocks, offset)
    call = call if distance_bias is None else _with_distance_bias(call, distance_bias, offset)
    if int8 and all(is_cache(x) and x.stride(3) == 1 and len(x) == len(call.q) for x in given):
        call = call._replace(k=given[0], v=given[1])  # Every back end reads these as they are.
    if not int8 and call.groups is None and _suits_sdpa(call):
        return fused.attend(call)
    output, lse = _attend(call)
    return (output, lse) if return_lse else output


def gathered_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    groups: Tensor,
    indices: Tensor,
    *,
    causal: bool = False,
    key_mask: Tensor | None = None,
    mask: Tensor | None = None,
    self_bias: float = 0.0,
    scale: float | None = None,
    **options: Any,
) -> Any:
    """Softmax attention of each query over the keys listed for its group.

    `groups` (N,H,L) names a row of `indices` (N,H,C,K), which holds key positions, or -1. A query
    whose group is outside 0..C−1 gives 0. `self_bias` is added to the score where j = i. The
    `options` are dropout, softcap and return_lse, and the result is as for `softmax_attention`.
    """
    call = _call(q, k, v, _reach(causal, None, 0), key_mask, mask, scale, **options)
    batch, length, heads, _ = call.q.shape
    checks.check_tensor("groups", groups, (torch.int64,), q)
    checks.check_tensor("indices", indices, (torch.int64,), q)
    checks.check_shape("groups", groups, "(N, H, L)", (batch, heads, length))
    if indices.dim() != 4 or indices.shape[:2] != (batch, heads):
        raise ValueError(f"indices is {tuple(indices.shape)}, not ({batch}, {heads}, C, K).")
    output, lse = _attend(call._replace(groups=groups, indices=indices, self_bias=float(self_bias)))
    return (output, lse) if call.return_lse else output


def softmax_weights(
    q: Tensor,
    k: Tensor,
    *,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    offset: int = 0,
    key_mask: Tensor | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi: Tensor | None = None,
    blocks: tuple[int, int] | None = None,
) -> Tensor:
    """The (N,H,L,S) weights that `softmax_attention` applies without storing them.

    With `sinks`, a row sums to less than 1.
    """
    call = _call(
        q, k, k, _reach(causal, window, offset), key_mask, mask, scale,
        offset=offset, softcap=softcap, sinks=sinks, alibi=alibi,
    )  # fmt: skip
    call = call if blocks is None else with_blocks(call, blocks, offset)
    return portable.softmax_weights(_in_range(call)).to(call.q.dtype)
