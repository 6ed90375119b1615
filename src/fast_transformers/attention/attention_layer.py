"""Multi-head attention with the weighting rule left to an inner attention."""

from torch import Tensor

from .._projection import project
from ..events import QKVEvent
from ..functional._rotary import rotate, token_positions
from ._masks import MaskLike, mask_or_all, mask_or_unspecified, padding_mask
from ._projections import Projections, gate_inputs


class AttentionLayer(Projections):
    """Projects queries, keys and values into heads, calls `attention`, and projects the result.

    Args:
        attention: Any callable with the signature of FullAttention.forward.
        d_model: The width of the queries and of the output.
        n_heads: H.
        d_keys: E, the width of a head's queries and keys; d_model // n_heads by default.
        d_values: D, the width of a head's values; d_model // n_heads by default.
        event_dispatcher: A dispatcher, or the name of one.
        d_model_keys: The width of the keys and values that come in; d_model by default.
        n_kv_heads: Fewer heads for keys and values, each shared by a group of query heads.
        rotary: Rotate queries and keys by their position. Padding takes up no position.
    """

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: MaskLike = None,
        query_lengths: MaskLike = None,
        key_lengths: MaskLike = None,
    ) -> Tensor:
        """Attend. A missing mask allows everything, except that a causal type is then causal.

        Args:
            queries: (N, L, d_model).
            keys: (N, S, d_model_keys).
            values: (N, S, d_model_keys).
            attn_mask: (L, S), (N, L, S) or (N, H, L, S): which keys each query may see.
            query_lengths: (N, L): the real queries.
            key_lengths: (N, S): the real keys.

        Returns:
            (N, L, d_model).
        """
        self._check_sequences(queries=queries, keys=keys, values=values)
        attn_mask = mask_or_unspecified(attn_mask, "attn_mask", queries, keys)
        query_lengths = mask_or_all(query_lengths, "query_lengths", queries.shape[0], queries)
        key_lengths = mask_or_all(key_lengths, "key_lengths", keys.shape[0], keys)

        q = self._project_queries(queries)
        k, v = self._project_memory(keys, values)
        if self.rotary:
            q, k = _rotated(q, k, query_lengths, key_lengths)
        if self.event_dispatcher._wants(QKVEvent, self):
            self.event_dispatcher.dispatch(QKVEvent(self, q, k, v))

        attention = self.inner_attention
        k, v = self._fit_heads(k, v)
        heads = attention(
            q, k, v, attn_mask, query_lengths, key_lengths, **gate_inputs(attention, queries)
        )
        return project(self.out_projection, heads.flatten(2))


def _rotated(q: Tensor, k: Tensor, query_lengths: MaskLike, key_lengths: MaskLike) -> list[Tensor]:
    key_positions = token_positions(k, padding_mask(key_lengths, k, "key_lengths"))
    real_queries = padding_mask(query_lengths, q, "query_lengths")
    # In self attention it is enough to give the padding of the keys.
    if real_queries is None and q.shape[1] == k.shape[1]:
        return rotate(key_positions, q, k)
    return rotate(token_positions(q, real_queries), q) + rotate(key_positions, k)
