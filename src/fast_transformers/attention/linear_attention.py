"""Linear attention (Katharopoulos et al. 2020)."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._masks.objects import MaskLike
from .._masks.resolving import Biases, Masks
from .._support.options import whole_number
from .._support.values import require
from ..events import EventDispatcher
from ..feature_maps.base import FeatureMap, elu_feature_map, is_plain_elu
from ..functional.weights import linear_weights
from .base import InnerAttention
from .context import Context, features

__all__ = ["LinearAttention"]

_NOT_A_FACTORY = (
    "feature_map is {!r}, but must be a factory: given query_dimensions, it returns a FeatureMap. "
    "For an elementwise function, pass ActivationFunctionFeatureMap.factory(fn)."
)
_UNEVEN = (
    "attn_mask differs between queries, but linear attention shows all of them the same keys. "
    "For a causal mask use causal-linear. For padding, pass it as length_mask."
)


class FeatureAttention(InnerAttention):
    """The weights φ(q)·φ(k), in causal or non-causal form."""

    grouped_heads = True
    _biases: Biases = "key"

    def __init__(
        self,
        query_dimensions: int,
        feature_map: Callable[[int], FeatureMap] | None = None,
        eps: float = 1e-6,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__(event_dispatcher)
        self.query_dimensions = whole_number("query_dimensions", query_dimensions)
        self.feature_map = _build(feature_map or elu_feature_map, self.query_dimensions)
        self.eps = eps

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return context.linear_attention(q, k, v, feature_map=self.feature_map, eps=self.eps)

    def attention_weights(
        self,
        queries: Tensor,
        keys: Tensor,
        attn_mask: MaskLike = None,
        key_lengths: MaskLike = None,
    ) -> Tensor:
        """The (N, H, L, S) weights that `forward` gives the values without forming them.

        Random features are those of the last call, if there was one.
        """
        queries, keys, _ = self._inputs(queries, keys, keys)
        masks = self._masks(queries, keys, attn_mask, key_lengths)
        if not getattr(self.feature_map, "_drawn", True):
            self.feature_map.new_feature_map(queries.device)
        q, k = features(self.feature_map, queries, keys, masks)
        weights = linear_weights(q, k, causal=masks.causal, key_mask=masks.key_mask, eps=self.eps)
        return weights.to(queries.dtype)

    def _check_inputs(self, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        if is_plain_elu(self.feature_map):
            super()._check_inputs(queries, keys, values)
        else:  # Widths and dtypes are the feature map's business.
            super()._check_inputs(*(x[..., :0].float() for x in (queries, keys, values)))

    def _upgrade(self) -> None:
        vars(self).setdefault("query_dimensions", getattr(self.feature_map, "query_dims", None))


class LinearAttention(FeatureAttention, name="linear"):
    """y_i = Σ_j w_ij v_j / (Σ_j w_ij + eps) with w_ij = φ(q_i)·φ(k_j): O(L + S).

    All queries see the same keys, so an attn_mask must have equal rows.

    Args:
        query_dimensions: E, the width of one head.
        feature_map: A factory E ↦ FeatureMap; elu(x) + 1 by default.
        eps: Added to the denominator.
        event_dispatcher: A dispatcher, or the name of one.
    """

    can_be_causal = False

    def _masks(
        self, queries: Tensor, keys: Tensor, attn_mask: MaskLike, key_lengths: MaskLike
    ) -> Masks:
        """The keys that both masks allow to every query, and their bias."""
        causal, key_mask, mask = super()._masks(queries, keys, attn_mask, key_lengths)
        require(not causal, _UNEVEN)
        if mask is None or mask.numel() == 0:
            return Masks(False, key_mask, None)
        mask = mask if mask.dim() == 4 else mask[None, None]
        row = mask[:, :1, :1]
        if mask.shape != row.shape:
            require((mask == row).all(), _UNEVEN)
        is_bias = row.is_floating_point()
        visible = (row != -torch.inf if is_bias else row)[:, 0, 0].expand(keys.shape[:2])
        visible = visible if key_mask is None else visible & key_mask
        return Masks(False, visible, row if is_bias else None)


def _build(factory: Callable[[int], FeatureMap], query_dimensions: int) -> FeatureMap:
    try:
        feature_map = factory(query_dimensions)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{_NOT_A_FACTORY.format(factory)} Calling it gave: {error}") from error
    if not hasattr(feature_map, "new_feature_map"):
        raise ValueError(_NOT_A_FACTORY.format(factory))
    return feature_map
