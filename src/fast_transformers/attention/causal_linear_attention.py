"""Causal linear attention (Katharopoulos et al. 2020)."""

from torch import Tensor

from ..functional import linear_attention
from ._features import FeatureAttention
from ._masks import MaskLike, resolve_masks
from ._scan import ParallelScan


class CausalLinearAttention(FeatureAttention, ParallelScan):
    """LinearAttention over the keys j ≤ i, with the same options: O(L).

    Queries and keys are aligned at the start when their lengths differ.
    """

    def attention_weights(
        self,
        queries: Tensor,
        keys: Tensor,
        attn_mask: MaskLike = None,
        key_lengths: MaskLike = None,
    ) -> Tensor:
        """The (N, H, L, S) weights that `forward` gives the values without forming them."""
        masks = resolve_masks(queries, keys, attn_mask, key_lengths, causal=True)
        return self._weights(queries, keys, masks.key_mask)


def causal_linear(Q: Tensor, K: Tensor, V: Tensor) -> Tensor:
    """Σ_{j≤i} (q_i·k_j) v_j, unnormalised, for (N, L, H, ·) tensors."""
    return linear_attention(Q, K, V, causal=True, feature_map=None, normalize=False)
