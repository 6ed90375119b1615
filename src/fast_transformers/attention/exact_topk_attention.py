"""Softmax attention over each query's best keys."""

from torch import Tensor

from .._masks.objects import MaskLike
from .._support.options import whole_number
from ..events import EventDispatcher
from ..functional.checks import fold_scale
from ..functional.topk import topk_attention, topk_weights
from .base import SoftmaxAttention


class ExactTopKAttention(SoftmaxAttention, name="exact-topk"):
    """Softmax over the `topk` allowed keys with the largest scores, bias included.

    The search takes O(L · S) time, but memory and the backward pass are O(L · topk). The other
    options are FullAttention's first three.
    """

    grouped_heads = True
    positional = False

    def __init__(
        self,
        topk: int = 32,
        softmax_temp: float | None = None,
        attention_dropout: float = 0.1,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__(softmax_temp, attention_dropout, event_dispatcher)
        self.topk = whole_number("topk", topk)

    def forward(  # type: ignore[override]
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: MaskLike = None,
        query_lengths: MaskLike = None,
        key_lengths: MaskLike = None,
    ) -> Tensor:
        """Queries (N, L, H, E), keys (N, S, H, E) and values (N, S, H, D) give (N, L, H, D)."""
        queries, keys, values = self._inputs(queries, keys, values, query_lengths)
        masks = self._masks(queries, keys, attn_mask, key_lengths)
        queries, scale = fold_scale(queries, self._temperature(queries))
        return topk_attention(
            queries,
            keys,
            values,
            topk=self.topk,
            scale=scale,
            dropout=self._dropout_rate,
            **masks._asdict(),
        )

    def attention_weights(
        self,
        queries: Tensor,
        keys: Tensor,
        attn_mask: MaskLike = None,
        key_lengths: MaskLike = None,
    ) -> Tensor:
        """The (N, H, L, S) weights, before dropout, that `forward` gives the values."""
        queries, keys, _ = self._inputs(queries, keys, keys)
        masks = self._masks(queries, keys, attn_mask, key_lengths)
        queries, scale = fold_scale(queries, self._temperature(queries))
        return topk_weights(queries, keys, topk=self.topk, scale=scale, **masks._asdict())
