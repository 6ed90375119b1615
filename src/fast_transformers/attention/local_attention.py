"""Softmax attention in a sliding window."""

from typing import Any

from torch import Tensor

from .._support.options import whole_number
from ..events import EventDispatcher
from .full_attention import ExactSoftmax


class LocalAttention(ExactSoftmax, name="local"):
    """Softmax over the `local_context` keys around each query: O(L · local_context).

    An even window sees one more key behind than ahead. The other options are FullAttention's.

    The first `global_tokens` real tokens are visible to every query (Xiao et al. 2024). With rotary
    positions they are seen as if they stood just before the window, so a text may be endless.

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
        global_tokens: int = 0,
    ) -> None:
        scores: dict[str, Any] = {"softcap": softcap, "sinks": sinks, "alibi": alibi}
        super().__init__(
            softmax_temp, attention_dropout, event_dispatcher, n_heads=n_heads, **scores
        )
        self.local_context = whole_number("local_context", local_context)
        self.global_tokens = whole_number("global_tokens", global_tokens, minimum=0)
        if self.global_tokens and alibi is not False and alibi is not None:
            raise ValueError("global_tokens cannot go with alibi, which fades the first tokens.")

    @property
    def _moves_tokens(self) -> bool:
        return bool(self.global_tokens)

    @property
    def exact_softmax(self) -> bool:
        return super().exact_softmax and not self.global_tokens

    def _score_options(self, q: Tensor) -> dict[str, Any]:
        first = {"global_tokens": self.global_tokens} if self.global_tokens else {}
        return super()._score_options(q) | first

    def window(self) -> tuple[int, int]:
        behind = self.local_context // 2
        return behind, self.local_context - behind - 1
