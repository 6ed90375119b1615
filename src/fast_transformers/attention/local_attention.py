"""Softmax attention in a sliding window."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from .._layers.masks import padding_and_bias
from .._support.options import whole_number
from ..events import EventDispatcher
from .context import Context
from .full_attention import ExactSoftmax


class LocalAttention(ExactSoftmax, name="local"):
    """Softmax over the `local_context` keys around each query: O(L · local_context).

    An even window sees one more key behind than ahead. The other options are FullAttention's.

        local_context = 4:    1 1 . . .
                              1 1 1 . .
                              1 1 1 1 .
                              . 1 1 1 1
                              . . 1 1 1
    """

    # In Idiap's library, a padded query whose window holds only padding gets the window's mean
    # value instead of 0. A model that it pickled goes on doing so. No real output depends on it.
    _averages_padding = False

    def __init__(
        self,
        local_context: int,
        softmax_temp: float | None = None,
        attention_dropout: float = 0.1,
        event_dispatcher: str | EventDispatcher = "",
        *,
        softcap: float | None = None,
        sinks: bool | Tensor = False,
        alibi: bool | Tensor = False,
        n_heads: int | None = None,
    ) -> None:
        scores: dict[str, Any] = {"softcap": softcap, "sinks": sinks, "alibi": alibi}
        super().__init__(
            softmax_temp, attention_dropout, event_dispatcher, n_heads=n_heads, **scores
        )
        self.local_context = whole_number("local_context", local_context)

    def window(self) -> tuple[int, int]:
        behind = self.local_context // 2
        return behind, self.local_context - behind - 1

    def _upgrade(self) -> None:
        if self.event_dispatcher._from_original:
            self._averages_padding = True

    def _with_padded_rows(self, y: Tensor, v: Tensor, context: Context) -> Tensor:
        if not self._averages_padding or y.shape != v.shape or not y.numel():
            return y
        real_queries = padding_and_bias(context._query_lengths, y, "query_lengths")[0]
        real_keys = context._masks.key_mask
        if real_queries is None or real_keys is None:
            return y
        size, margins = self.local_context, self.window()
        kept = real_queries | pad(real_keys, margins).unfold(1, size, 1).any(2)
        means = pad(v, (0, 0, 0, 0, *margins)).unfold(1, size, 1).mean(4)
        return y.where(kept[:, :, None, None], means.to(y.dtype))
