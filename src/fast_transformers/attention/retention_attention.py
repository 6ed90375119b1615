"""Retention (Sun et al. 2023)."""

from ._gated import RetentionRule
from ._scan import ParallelScan


class RetentionAttention(RetentionRule, ParallelScan):
    """Causal linear attention whose state fades by γ = 1 − 2^(−5 − h) per token in key head h.

    With φ = elu + 1, key j has the weight γ^(i − j) φ(q_i)·φ(k_j), and the weights are normalised.
    It has no parameters.
    """
