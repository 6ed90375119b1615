"""Softmax over each query's best keys. q is (N,L,H,E), k (N,S,G,E) and v (N,S,G,D)."""

from typing import Any

import torch
from torch import Tensor

from .selection import top_keys
from .softmax import gathered_attention, softmax_attention, softmax_weights


def topk_attention(
    q: Tensor, k: Tensor, v: Tensor, *, topk: int, scale: float | None, dropout: float, **masks: Any
) -> Tensor:
    """(N,L,H,D). `masks` are `causal`, `key_mask` and `mask`."""
    if topk >= k.shape[1]:
        exact: Tensor = softmax_attention(q, k, v, scale=scale, dropout=dropout, **masks)
        return exact
    top = top_keys(q, k, topk, scale=scale, **masks)
    own_list = torch.arange(q.shape[1], device=q.device).expand(top.shape[:3])
    bias = _bias(masks["mask"])  # Only allowed keys are listed, so the other masks are spent.
    y: Tensor = gathered_attention(q, k, v, own_list, top, mask=bias, scale=scale, dropout=dropout)
    return y


def topk_weights(q: Tensor, k: Tensor, *, topk: int, scale: float | None, **masks: Any) -> Tensor:
    """The (N,H,L,S) weights that `topk_attention` applies."""
    top = top_keys(q, k, min(topk, k.shape[1]), scale=scale, **masks)
    # Column 0 catches the empty slots, which hold -1.
    chosen = top.new_zeros((*top.shape[:3], k.shape[1] + 1), dtype=torch.bool)
    chosen = chosen.scatter(3, top + 1, True)
    bias = _bias(masks["mask"])
    mask = chosen[..., 1:] if bias is None else bias.where(chosen[..., 1:], -torch.inf)
    return softmax_weights(q, k, key_mask=masks["key_mask"], mask=mask, scale=scale)


def _bias(mask: Tensor | None) -> Tensor | None:
    return mask if mask is not None and mask.is_floating_point() else None
