"""What the linear types share: a feature map φ, and the weights φ(q)·φ(k)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._autocast import without_autocast
from .._options import whole_number
from ..events import EventDispatcher
from ..feature_maps.base import FeatureMap, elu_feature_map, is_plain_elu
from ..functional._checks import accumulation_dtype, autocast_inputs
from ..functional._padding import without_padding
from ..functional._weights import linear_weights
from ._base import InnerAttention
from ._scan import State, linear_scan

_NOT_A_FACTORY = (
    "feature_map is {!r}, but must be a factory: given query_dimensions, it returns a FeatureMap. "
    "For an elementwise function, pass ActivationFunctionFeatureMap.factory(fn)."
)


class FeatureAttention(InnerAttention):
    """The options of LinearAttention, and its sums in causal or non-causal form."""

    grouped_heads = True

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

    def _scan(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        key_mask: Tensor | None,
        state: State | None = None,
        inputs: Tensor | None = None,
        keep_state: bool = False,
    ) -> tuple[Tensor, State]:
        options: dict[str, Any] = {
            "causal": self.always_causal,
            "eps": self.eps,
            "key_mask": key_mask,
        }
        feature_map = self.feature_map
        if is_plain_elu(feature_map):
            return linear_scan(queries, keys, values, state, keep_state, **options)
        if state is None:
            feature_map.new_feature_map(queries.device)
        q, k = self._features(queries, keys, key_mask)
        return self._scan_features(q, k, values, state, keep_state, **options)

    def _features(
        self, queries: Tensor, keys: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return (
            self.feature_map.forward_queries(queries),
            self.feature_map.forward_keys(without_padding(keys, key_mask)),
        )

    @staticmethod
    def _scan_features(
        q: Tensor, k: Tensor, v: Tensor, state: State | None, keep_state: bool, **options: Any
    ) -> tuple[Tensor, State]:
        (v,) = autocast_inputs(v)
        if q.dtype == k.dtype == v.dtype:
            return linear_scan(q, k, v, state, keep_state, feature_map=None, **options)
        # A map may return wider features than it was given, and may need their range.
        wide = torch.promote_types(q.dtype, v.dtype)
        with without_autocast(q):
            output, state = linear_scan(
                q.to(wide), k.to(wide), v.to(wide), state, keep_state, feature_map=None, **options
            )
        return output.to(v.dtype), state

    def _weights(self, queries: Tensor, keys: Tensor, key_mask: Tensor | None) -> Tensor:
        """(N, H, L, S), with the random features of the last call if there was one."""
        if not getattr(self.feature_map, "_drawn", True):
            self.feature_map.new_feature_map(queries.device)
        wide = accumulation_dtype(queries.dtype) if is_plain_elu(self.feature_map) else keys.dtype
        q, k = self._features(queries.to(wide), keys.to(wide), key_mask)
        weights = linear_weights(q, k, causal=self.always_causal, key_mask=key_mask, eps=self.eps)
        return weights.to(queries.dtype)


def _build(factory: Callable[[int], FeatureMap], query_dimensions: int) -> FeatureMap:
    try:
        feature_map = factory(query_dimensions)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{_NOT_A_FACTORY.format(factory)} Calling it gave: {error}") from error
    if not hasattr(feature_map, "new_feature_map"):
        raise ValueError(_NOT_A_FACTORY.format(factory))
    return feature_map
