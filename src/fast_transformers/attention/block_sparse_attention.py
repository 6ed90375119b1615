"""Softmax attention over a few blocks of keys (see Lu et al. 2025)."""

from typing import Any

from torch import Tensor

from .._support.options import whole_number
from ..events import EventDispatcher
from .full_attention import ExactSoftmax


class BlockSparseAttention(ExactSoftmax, name="block-sparse"):
    """Exact softmax over `n_blocks` blocks of `block_size` keys. It needs no training.

    A query takes its own block, the first, the n_blocks // 8 most recent (at least one, from 3
    blocks up), and those that hold the clusters of keys that it scores highest. Each query chooses
    for itself, so no key that a mask hides has a say, nor under a causal mask a later token. A text
    of at most `n_blocks` blocks gets exactly FullAttention, whose other options it has.

        n_blocks = 4:    1 1 1 1 . . .
                         1 . 1 1 1 . .
                         1 1 . . 1 1 .
                         1 . . 1 . 1 1
    """

    def __init__(
        self,
        block_size: int = 64,
        n_blocks: int = 20,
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
        self.block_size = whole_number("block_size", block_size)
        self.n_blocks = whole_number("n_blocks", n_blocks, minimum=2)

    def _score_options(self, q: Tensor) -> dict[str, Any]:
        return super()._score_options(q) | {"blocks": (self.block_size, self.n_blocks)}
