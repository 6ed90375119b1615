"""Exact softmax attention, shared by the full and local types and their recurrent twins."""

from collections.abc import Callable

from torch import Tensor

from .._options import whole_number
from .._shortcuts import is_plain_dropout
from ..events import AttentionEvent, EventDispatcher
from ..functional import softmax_attention
from ..functional._softmax import softmax_weights
from ..functional._weights import weighted_values
from ._base import SoftmaxAttention
from ._masks import MaskLike, Masks, resolve_masks


class ExactSoftmax(SoftmaxAttention):
    """Softmax over all allowed keys, or over those within `window()`."""

    grouped_heads = True

    def window(self) -> tuple[int, int] | None:
        """How many keys a query sees behind and ahead of itself. None is all of them."""
        return None

    def _attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        masks: Masks,
        offset: int = 0,
        event_layout: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """(N, L, H, D). `event_layout` turns (N, H, L, S) weights into what listeners expect."""
        window = self.window()
        # Only full attention shows its weights, and only to somebody who is looking.
        if window is None and (
            self.event_dispatcher._wants(AttentionEvent, self) or not is_plain_dropout(self.dropout)
        ):
            weights = self.dropout(self._weights(queries, keys, masks, offset))
            shown = weights if event_layout is None else event_layout(weights)
            self.event_dispatcher.dispatch(AttentionEvent(self, shown))
            return weighted_values(weights, values, masks.key_mask)
        return softmax_attention(
            queries,
            keys,
            values,
            causal=masks.causal,
            window=window,
            offset=offset,
            key_mask=masks.key_mask,
            mask=masks.mask,
            scale=self._scale,
            dropout=self._dropout_rate,
        )

    def _weights(self, queries: Tensor, keys: Tensor, masks: Masks, offset: int = 0) -> Tensor:
        return softmax_weights(
            queries,
            keys,
            causal=masks.causal,
            window=self.window(),
            offset=offset,
            key_mask=masks.key_mask,
            mask=masks.mask,
            scale=self._scale,
        )


class LocalWindow(ExactSoftmax):
    """The option and the window of local attention."""

    def __init__(
        self,
        local_context: int,
        softmax_temp: float | None = None,
        attention_dropout: float = 0.1,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__(softmax_temp, attention_dropout, event_dispatcher)
        self.local_context = whole_number("local_context", local_context)

    def window(self) -> tuple[int, int]:
        behind = self.local_context // 2
        return behind, self.local_context - behind - 1


class ParallelSoftmax(ExactSoftmax):
    """Exact softmax on whole sequences."""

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
        return self._attend(queries, keys, values, masks)

    def attention_weights(
        self,
        queries: Tensor,
        keys: Tensor,
        attn_mask: MaskLike = None,
        key_lengths: MaskLike = None,
    ) -> Tensor:
        """The (N, H, L, S) weights, before dropout, that `forward` gives the values."""
        return self._weights(queries, keys, resolve_masks(queries, keys, attn_mask, key_lengths))
