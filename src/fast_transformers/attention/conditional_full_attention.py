"""Exact attention on short sequences, and a cheaper type on long ones."""

from typing import Any

from torch import Tensor

from .._options import whole_number
from ..events import EventDispatcher
from ..masking import LengthMask, TriangularCausalMask
from ._base import InnerAttention
from ._masks import MaskLike, is_unspecified, mask_or_all, mask_or_unspecified
from ._projections import gate_inputs
from .full_attention import FullAttention


class ConditionalFullAttention(InnerAttention):
    """FullAttention if L and S are both at most `length_limit`, else `other_attention`.

    Builders write it as "conditional-full:linear". If the other attention is a causal type and
    attn_mask is left out, both branches are causal.
    """

    def __init__(
        self,
        other_attention: Any,
        length_limit: int = 512,
        softmax_temp: float | None = None,
        attention_dropout: float = 0.1,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__(event_dispatcher)
        self.full_attention = FullAttention(softmax_temp, attention_dropout, event_dispatcher)
        self.other_attention = other_attention
        self.length_limit = whole_number("length_limit", length_limit, minimum=0)
        self.softmax_temp = softmax_temp
        for flag in ("always_causal", "grouped_heads", "needs_input"):
            setattr(self, flag, getattr(other_attention, flag, False))

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: MaskLike = None,
        query_lengths: MaskLike = None,
        key_lengths: MaskLike = None,
        *,
        inputs: Tensor | None = None,
    ) -> Tensor:
        """Queries (N, L, H, E), keys (N, S, H, E) and values (N, S, H, D) give (N, L, H, D)."""
        attn_mask = mask_or_unspecified(attn_mask, "attn_mask", queries, keys)
        query_lengths = mask_or_all(query_lengths, "query_lengths", queries.shape[0], queries)
        key_lengths = mask_or_all(key_lengths, "key_lengths", keys.shape[0], keys)
        attention, extra = self.other_attention, gate_inputs(self.other_attention, inputs)
        if queries.shape[1] <= self.length_limit and keys.shape[1] <= self.length_limit:
            attention, extra = self.full_attention, {}
            if self.always_causal and is_unspecified(attn_mask):
                attn_mask = _causal_mask(queries, keys)
        output: Tensor = attention(
            queries, keys, values, attn_mask, query_lengths, key_lengths, **extra
        )
        return output


def _causal_mask(queries: Tensor, keys: Tensor) -> LengthMask:
    """(L, S), aligned at the start."""
    triangle = TriangularCausalMask(queries.shape[1], device=queries.device)
    if queries.shape[1] == keys.shape[1]:
        return triangle
    return LengthMask(triangle.lengths, max_len=keys.shape[1])
