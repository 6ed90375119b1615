"""Retention (Sun et al. 2023)."""

import torch
from torch import Tensor

from ..functional.checks import accumulation_dtype
from .base import CausalScan
from .context import Context


class RetentionAttention(CausalScan, name="retention"):
    """Causal linear attention whose state fades by γ = 1 − 2^(−5 − h) per token in key head h.

    With φ = elu + 1, key j has the weight γ^(i − j) φ(q_i)·φ(k_j), and the weights are normalised.
    It has no parameters.
    """

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        heads = torch.arange(k.shape[2], dtype=accumulation_dtype(k.dtype), device=k.device)
        log_decay = torch.log(1 - 2.0 ** (-5 - heads)).expand(k.shape[:3])
        return context.linear_attention(q, k, v, log_decay=log_decay)
