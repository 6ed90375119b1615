"""Softmax over each query's best keys. q is (N,L,H,E), k (N,S,G,E) and v (N,S,G,D)."""

from typing import Any

import torch
from torch import Tensor

from ._selection import top_keys
from ._softmax import gathered_attention, softmax_attention, softmax_weights


def topk_attention(
    q: Tensor, k: Tensor, v: Tensor, *, topk: int, scale: float | None, dropout: float, **masks: Any
) -> Tensor:
    """(N,L,H,D). `masks` are `causal`, `key_mask` and a bool `mask`."""
    if topk >= k.shape[1]:
        return softmax_attention(q, k, v, scale=scale, dropout=dropout, **masks)
    top = top_keys(q, k, topk, **masks)  # Lists allowed keys only, so the masks are spent.
    own_list = torch.arange(q.shape[1], device=q.device).expand(top.shape[:3])
    return gathered_attention(q, k, v, own_list, top, scale=scale, dropout=dropout)


def topk_weights(q: Tensor, k: Tensor, *, topk: int, scale: float | None, **masks: Any) -> Tensor:
    """The (N,H,L,S) weights that `topk_attention` applies."""
    top = top_keys(q, k, min(topk, k.shape[1]), **masks)
    # Column 0 catches the empty slots, which hold -1.
    chosen = top.new_zeros((*top.shape[:3], k.shape[1] + 1), dtype=torch.bool)
    chosen.scatter_(3, top + 1, True)
    return softmax_weights(q, k, key_mask=masks["key_mask"], mask=chosen[..., 1:], scale=scale)
