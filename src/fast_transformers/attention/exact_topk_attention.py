"""Softmax attention over each query's best keys."""

from torch import Tensor

from .._options import whole_number
from ..events import EventDispatcher
from ..functional._topk import topk_attention, topk_weights
from ._base import SoftmaxAttention
from ._masks import MaskLike, resolve_masks


class ExactTopKAttention(SoftmaxAttention):
    """Softmax over the `topk` allowed keys with the largest q_i·k_j.

    The search takes O(L · S) time, but memory and the backward pass are O(L · topk). The other
    options are FullAttention's.
    """

    grouped_heads = True

    def __init__(
        self,
        topk: int = 32,
        softmax_temp: float | None = None,
        attention_dropout: float = 0.1,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__(softmax_temp, attention_dropout, event_dispatcher)
        self.topk = whole_number("topk", topk)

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
        masks = resolve_masks(queries, keys, attn_mask, key_lengths)
        return topk_attention(
            queries,
            keys,
            values,
            topk=self.topk,
            scale=self._scale,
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
        masks = resolve_masks(queries, keys, attn_mask, key_lengths)
        return topk_weights(queries, keys, topk=self.topk, scale=self._scale, **masks._asdict())
