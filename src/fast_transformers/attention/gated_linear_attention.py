"""Gated linear attention (Yang et al. 2024)."""

from ._gated import GatedLinearRule
from ._scan import ParallelScan


class GatedLinearAttention(GatedLinearRule, ParallelScan):
    """Causal linear attention in which each token decides how much of each channel to keep.

        a_t = σ(gate_up(gate_down(x_t)))^(1/16)
        S_t = diag(a_t) S_{t−1} + φ(k_t) v_tᵀ

    x is the layer's input and φ = elu + 1. The output is normalised, as in linear attention.

    Args:
        model_dimensions: The width of x.
        n_heads: H.
        query_dimensions: E, the width of one head.
        n_kv_heads: The number of key heads, which have the gates; H by default.
        event_dispatcher: A dispatcher, or the name of one.
    """
