"""Exact attention on short sequences, and a cheaper type on long ones."""

from typing import Any

from torch import Tensor

from .._layers.projections import gate_inputs
from .._masks.objects import MaskLike, is_unspecified, mask_or_all, mask_or_unspecified
from .._masks.resolving import resolve_masks
from .._support.options import whole_number
from ..events import EventDispatcher
from ..masking import LengthMask, TriangularCausalMask
from .base import InnerAttention
from .full_attention import FullAttention


class ConditionalFullAttention(InnerAttention, name="conditional-full"):
    """FullAttention if L and S are both at most `length_limit`, else `other_attention`.

    Builders write it as "conditional-full:linear". If the other attention is a causal type and
    attn_mask is left out, both branches are causal. The other options are FullAttention's.
    """

    def __init__(
        self,
        other_attention: Any,
        length_limit: int = 512,
        softmax_temp: float | None = None,
        attention_dropout: float = 0.1,
        event_dispatcher: str | EventDispatcher = "",
        *,
        softcap: float | None = None,
        sinks: bool | Tensor = False,
        alibi: bool | Tensor = False,
        n_heads: int | None = None,
    ) -> None:
        super().__init__(event_dispatcher)
        self.full_attention = FullAttention(
            softmax_temp,
            attention_dropout,
            event_dispatcher,
            softcap=softcap,
            sinks=sinks,
            alibi=alibi,
            n_heads=n_heads,
        )
        self.other_attention = other_attention
        self.length_limit = whole_number("length_limit", length_limit, minimum=0)
        self.softmax_temp = softmax_temp
        self._upgrade()

    def _upgrade(self) -> None:
        """It can do what the other attention can. Older pickles do not say so."""
        vars(self).setdefault("softmax_temp", getattr(self.full_attention, "softmax_temp", None))
        for flag in "always_causal", "can_be_causal", "grouped_heads", "needs_input":
            default = getattr(InnerAttention, flag)
            vars(self).setdefault(flag, getattr(self.other_attention, flag, default))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "softmax_temp" and hasattr(self, "full_attention"):
            self.full_attention.softmax_temp = value

    def forward(  # type: ignore[override]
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
                # It raises if a layer has written something else into the missing mask.
                resolve_masks(queries, keys, attn_mask, None, causal=True, attention=self)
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
