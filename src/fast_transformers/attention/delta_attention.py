"""The gated delta rule (Yang et al. 2025)."""

from ._gated import DeltaRule
from ._scan import ParallelScan


class DeltaAttention(DeltaRule, ParallelScan):
    """Each token replaces part of the value stored under its key, instead of adding to it.

        a_t = σ(decay_projection(x_t)),  β_t = σ(beta_projection(x_t))
        P   = a_t S_{t−1}
        S_t = P + β_t k_t (v_t − Pᵀ k_t)ᵀ
        y_t = q_tᵀ S_t / √E

    x is the layer's input. Queries and keys are scaled to unit length.

    Args:
        model_dimensions: The width of x.
        n_heads: H.
        n_kv_heads: The number of key heads, which have the gates; H by default.
        event_dispatcher: A dispatcher, or the name of one.
    """
