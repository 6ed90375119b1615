"""Attention with its weights written out, for those who want to look at them."""

import torch
from torch import Tensor

from .._support.autocast import without_autocast
from .checks import accumulation_dtype
from .padding import without_padding


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """(..., H_kv, E) → (..., heads, E), so that query head h meets key head h // group."""
    if x.shape[-2] == heads:
        return x
    if x.shape[-2] == 0 or heads % x.shape[-2]:
        raise ValueError(
            f"keys have {x.shape[-2]} heads, which must divide the {heads} of queries."
        )
    return x.repeat_interleave(heads // x.shape[-2], dim=-2)


def weighted_values(weights: Tensor, values: Tensor, key_mask: Tensor | None) -> Tensor:
    """Weights (N, H, L, S) times values (N, S, H_kv, D): contiguous (N, L, H, D)."""
    values = repeat_heads(without_padding(values, key_mask), weights.shape[1])
    return torch.einsum("nhls,nshd->nlhd", weights.to(values.dtype), values).contiguous()


def linear_weights(
    q: Tensor, k: Tensor, *, causal: bool, key_mask: Tensor | None, eps: float
) -> Tensor:
    """(N, H, L, S): q_i·k_j / (Σ_j q_i·k_j + eps) over the allowed j, for features q and k."""
    dtype = accumulation_dtype(q.dtype)
    with without_autocast(q):
        scores = torch.einsum("nlhe,nshe->nhls", q.to(dtype), repeat_heads(k, q.shape[2]).to(dtype))
    if key_mask is not None:
        scores = torch.where(key_mask[:, None, None], scores, 0)
    if causal:
        scores = scores.tril()
    return scores / (scores.sum(-1, keepdim=True) + eps)
