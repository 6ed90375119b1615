"""Softmax attention over all keys, a window of keys, or listed keys."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .. import _operators, _tracing, backends
from ..backends import calls, portable
from . import _checks

_FAR = 1 << 40  # Beyond any sequence, yet safe to add to a position.
_FEW_PRODUCTS = 1 << 22


def _position(name: str, value: Any) -> Any:
    if isinstance(value, int | Integral):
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
    offset = _position("offset", offset)
    if window is None:
        return None, _near(offset) if causal else None
    if not isinstance(window, tuple | list) or len(window) != 2:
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
) -> calls.Softmax:
    q, k, v = _checks.checked_qkv(q, k, v)
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout is {dropout}, but must be a probability between 0 and 1.")
    seed = torch.randint(2**31 - 1, (), dtype=torch.int32, device=q.device) if dropout else None
    return calls.Softmax(
        q=q,
        k=k,
        v=v,
        mask=_checks.checked_mask(mask, q, k),
        key_mask=_checks.checked_key_mask(key_mask, k),
        cu_seqlens=_checks.checked_cu_seqlens(cu_seqlens, q, k),
        groups=None,
        indices=None,
        seed=seed,
        first=reach[0],
        last=reach[1],
        scale=_checks.checked_scale(scale, q),
        dropout=float(dropout),
        self_bias=0.0,
    )


def _suits_sdpa(call: calls.Softmax) -> bool:
    """True for the plain dense calls on which torch's own is fastest.

    Those are the ones that no kernel of ours serves, and those too small to repay reaching it.
    """
    q, k, v = call[:3]
    plain = call.mask is None and call.key_mask is None and call.cu_seqlens is None
    if not plain or call.first is not None or call.last not in (None, 0) or backends.requested():
        return False
    if not q.is_cpu:
        return not _tracing.needs_plain_torch() and bool(q.numel() * v.numel())
    # On a CPU its fused form has no second derivative, no dropout and one width.
    if call.dropout or not _tracing.unobserved(q, k, v):
        return False
    _, keys, _, width = v.shape
    products = q.numel() * keys
    fastest = q.dtype == torch.float64 or (q.dtype == torch.float32 and products <= _FEW_PRODUCTS)
    # With fewer keys than fill a vector, it takes a row of NaN scores for an empty one.
    return fastest and products > 0 and q.shape[3] == width and keys >= 16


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
) -> Tensor:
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
        scale: 1/√E by default.
        dropout: The chance that a normalised weight is dropped. Follows `torch.manual_seed`.
        cu_seqlens: Int boundaries [0, ..., L] of sequences packed along L, with N = 1.

    Returns:
        (N,L,H,D), contiguous.
    """
    call = _call(
        q, k, v, _reach(causal, window, offset), key_mask, mask, scale, dropout, cu_seqlens
    )
    if not _suits_sdpa(call):
        return _operators.softmax(call)[0]
    output = scaled_dot_product_attention(
        call.q.transpose(1, 2),
        call.k.transpose(1, 2),
        call.v.transpose(1, 2),
        dropout_p=call.dropout,
        is_causal=call.last is not None,
        scale=call.scale,
        enable_gqa=q.shape[2] != k.shape[2],
    )
    return output.transpose(1, 2).contiguous()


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
    dropout: float = 0.0,
) -> Tensor:
    """Softmax attention of each query over the keys listed for its group.

    `groups` (N,H,L) names a row of `indices` (N,H,C,K), which holds key positions, or -1. A query
    whose group is outside 0..C−1 gives 0. `self_bias` is added to the score where j = i.
    """
    call = _call(q, k, v, _reach(causal, None, 0), key_mask, mask, scale, dropout)
    batch, length, heads, _ = q.shape
    _checks.check_tensor("groups", groups, (torch.int64,), q)
    _checks.check_tensor("indices", indices, (torch.int64,), q)
    _checks.check_shape("groups", groups, "(N, H, L)", (batch, heads, length))
    if indices.dim() != 4 or indices.shape[:2] != (batch, heads):
        raise ValueError(f"indices is {tuple(indices.shape)}, not ({batch}, {heads}, C, K).")
    call = call._replace(groups=groups, indices=indices, self_bias=float(self_bias))
    return _operators.softmax(call)[0]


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
) -> Tensor:
    """The (N,H,L,S) weights that `softmax_attention` applies without storing them."""
    call = _call(q, k, k, _reach(causal, window, offset), key_mask, mask, scale)
    return portable.softmax_weights(call)
