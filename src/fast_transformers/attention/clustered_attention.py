"""Clustered attention (Vyas et al. 2020)."""

from torch import Tensor

from .._masks.objects import MaskLike
from ..functional.clustered import clustered_attention
from ._approximate import QueryClustering


class ClusteredAttention(QueryClustering, name="clustered", bits=63):
    """Each query gets the softmax attention of its cluster's mean query: O((L + S) · clusters).

    Queries are hashed by random planes and grouped by k-means on the hashes. That happens afresh
    on every call, in eval mode too, and follows `torch.manual_seed`. Padded queries give 0.

    Args:
        clusters: The number of clusters for each sample and head.
        iterations: Rounds of k-means.
        bits: The number of planes, 64 at most.
        hash_bias: Whether the planes may miss the origin.
        softmax_temp: Multiplies the scores. None or 0 means 1/√E.
        attention_dropout: The rate at which weights are dropped, in one draw per cluster.
        event_dispatcher: A dispatcher, or the name of one.
    """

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
        clusters = self._cluster(queries, query_lengths)
        return clustered_attention(
            clusters,
            keys,
            values,
            key_mask=masks.key_mask,
            bias=masks.mask,
            scale=self._temperature(queries),
            dropout=self._dropout_rate,
        )
