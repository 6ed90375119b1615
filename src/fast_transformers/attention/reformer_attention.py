"""Attention by locality-sensitive hashing (Kitaev et al. 2020)."""

from torch import Tensor

from .._masks.objects import MaskLike
from .._support.options import whole_number
from ..events import EventDispatcher
from ..functional.reformer import reformer_attention
from ._approximate import warn_of_leak
from .base import SoftmaxAttention


class ReformerAttention(SoftmaxAttention, name="reformer", bits=63):
    """Self attention among positions that hash alike: O(rounds · L · chunk_size), and a sort.

    `keys` is ignored: k_j = q_j / ‖q_j‖. Each round sorts the positions by a random bucket and cuts
    them into chunks. A query sees its own chunk and the one before, whatever their buckets. The
    output is the mean of the rounds.

    A causal mask does not make this strictly causal, and it warns so once: later tokens move the
    edges of the chunks.

    Args:
        chunk_size: Positions in a chunk. The last one may be shorter.
        bits: Random directions in a round; there are twice as many buckets.
        rounds: The number of independent hashes.
        masked: Let a token see itself only if it can see nothing else.
        softmax_temp: Multiplies the scores. None or 0 means 1/√E.
        attention_dropout: The rate at which normalised weights are dropped in training.
        event_dispatcher: A dispatcher, or the name of one.
    """

    can_be_causal = False
    grouped_heads = True
    positional = False

    def __init__(
        self,
        chunk_size: int = 32,
        bits: int = 8,
        rounds: int = 4,
        masked: bool = False,
        softmax_temp: float | None = None,
        attention_dropout: float = 0.1,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__(softmax_temp, attention_dropout, event_dispatcher)
        self.chunk_size = whole_number("chunk_size", chunk_size)
        self.bits = whole_number("bits", bits)
        self.rounds = whole_number("rounds", rounds)
        self.masked = masked

    def forward(  # type: ignore[override]
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: MaskLike = None,
        query_lengths: MaskLike = None,
        key_lengths: MaskLike = None,
    ) -> Tensor:
        """Queries (N, L, H, E) and values (N, L, H, D) give (N, L, H, D)."""
        if values.dim() != 4 or values.shape[1:2] != queries.shape[1:2]:
            raise ValueError(
                f"values is {tuple(values.shape)} and queries is {tuple(queries.shape)}, but "
                "reformer is for self attention: they must be (N, L, H, D) and (N, L, H, E)."
            )
        queries, _, values = self._inputs(queries, queries[:, :, : values.shape[2]], values)
        masks = self._masks(queries, queries, attn_mask, key_lengths)
        if masks.causal:
            warn_of_leak(self, "later tokens move the edges of the chunks")
        return reformer_attention(
            queries,
            values,
            chunk_size=self.chunk_size,
            bits=self.bits,
            rounds=self.rounds,
            masked=self.masked,
            scale=self._temperature(queries),
            dropout=self._dropout_rate,
            **masks._asdict(),
        )
