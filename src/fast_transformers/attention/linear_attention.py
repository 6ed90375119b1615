"""Linear attention (Katharopoulos et al. 2020)."""

from torch import Tensor

from ._features import FeatureAttention
from ._masks import MaskError, MaskLike, resolve_masks


class LinearAttention(FeatureAttention):
    """y_i = Σ_j w_ij v_j / (Σ_j w_ij + eps) with w_ij = φ(q_i)·φ(k_j): O(L + S).

    All queries see the same keys, so an attn_mask must have equal rows.

    Args:
        query_dimensions: E, the width of one head.
        feature_map: A factory E ↦ FeatureMap; elu(x) + 1 by default.
        eps: Added to the denominator.
        event_dispatcher: A dispatcher, or the name of one.
    """

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: MaskLike = None,
        query_lengths: MaskLike = None,
        key_lengths: MaskLike = None,
    ) -> Tensor:
        """Queries (N, L, H, E), keys (N, S, H, E) and values (N, S, H, D) give (N, L, H, D)."""
        key_mask = _visible_keys(queries, keys, attn_mask, key_lengths)
        return self._scan(queries, keys, values, key_mask)[0]

    def attention_weights(
        self,
        queries: Tensor,
        keys: Tensor,
        attn_mask: MaskLike = None,
        key_lengths: MaskLike = None,
    ) -> Tensor:
        """The (N, H, L, S) weights that `forward` gives the values without forming them."""
        return self._weights(queries, keys, _visible_keys(queries, keys, attn_mask, key_lengths))


def _visible_keys(
    queries: Tensor, keys: Tensor, attn_mask: MaskLike, key_lengths: MaskLike
) -> Tensor | None:
    """Bool (N, S): the keys that both masks allow to every query."""
    causal, key_mask, mask = resolve_masks(queries, keys, attn_mask, key_lengths)
    if mask is not None:
        mask = mask if mask.dim() == 4 else mask[None, None]
        first_row = mask[:, :1, :1]
    if causal or (mask is not None and mask.shape != first_row.shape and (mask != first_row).any()):
        raise MaskError(
            "attn_mask differs between queries, but linear attention shows all of them the same "
            "keys. For a causal mask use causal-linear. For padding, pass it as length_mask."
        )
    if mask is None or mask.numel() == 0:
        return key_mask
    visible = first_row[:, 0, 0].expand(keys.shape[:2])
    return visible if key_mask is None else visible & key_mask
