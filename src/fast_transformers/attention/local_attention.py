"""Softmax attention in a sliding window."""

from typing import Any

from torch import Tensor

from .._support.options import whole_number
from ..events import EventDispatcher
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
