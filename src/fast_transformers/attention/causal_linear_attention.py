"""Causal linear attention (Katharopoulos et al. 2020)."""

from torch import Tensor

from ..functional import linear_attention
from .linear_attention import FeatureAttention


class CausalLinearAttention(FeatureAttention, name="causal-linear"):
    """LinearAttention over the keys j ≤ i, with the same options: O(L).

    Queries and keys are aligned at the start when their lengths differ.
    """

    always_causal = True


def causal_linear(Q: Tensor, K: Tensor, V: Tensor) -> Tensor:
    """Σ_{j≤i} (q_i·k_j) v_j, unnormalised, for (N, L, H, ·) tensors."""
    return linear_attention(Q, K, V, causal=True, feature_map=None, normalize=False)
