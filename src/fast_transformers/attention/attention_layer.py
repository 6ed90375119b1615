"""Multi-head attention with the weighting rule left to an inner attention."""

import torch
from torch import Tensor

from .._layers.dense import project
from .._layers.projections import Projections, check_can_be_causal
from .._masks.lengths import padding_and_bias
from .._masks.objects import MaskLike, mask_or_all, mask_or_unspecified
from .._masks.pattern import combined
from .._masks.resolving import resolve_masks
from ..events import QKVEvent
from ..functional.checks import checked_cu_seqlens, same_batch
from ..functional.rotary import checked_positions, token_positions
from ..masking import BaseMask, TriangularCausalMask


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
        rotary_base: b: of R rotated channels, pair c turns by b^(−2c/R) radians per position.
        rotary_fraction: Rotate only this share of a head's channels: the first ones.
        rotary_scaling: Stretches the positions. A dict as in transformers: "rope_type" ("linear",
            "llama3" or "yarn"), "factor", and that type's other keys.
        causal: No token sees a later one, with no mask and on top of any.
        bias: Whether the four Linears have one. "qkv" leaves it out of the last only.
        qk_norm: An RMSNorm over each head of the queries and keys, before rotation.
        norm_eps: The eps of those norms; 1e-6 by default.
    """

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: MaskLike = None,
        query_lengths: MaskLike = None,
        key_lengths: MaskLike = None,
        *,
        cu_seqlens: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Attend. A missing mask allows everything, except that a causal type is then causal.

        Args:
            queries: (N, L, d_model).
            keys: (N, S, d_model_keys).
            values: (N, S, d_model_keys).
            attn_mask: (L, S), (N, L, S) or (N, H, L, S): which keys each query may see. A
                float tensor is added to the scores.
            query_lengths: (N, L): the real queries.
            key_lengths: (N, S): the real keys.
            cu_seqlens: The boundaries [0, ..., L] of sequences packed along L, with N = 1.
            positions: Integers (N or 1, L): the rotary positions in self attention, instead of
                each token's count of the real ones before it.

        Returns:
            (N, L, d_model).
        """
        self._check_sequences(queries=queries, keys=keys, values=values)
        attn_mask = mask_or_unspecified(attn_mask, "attn_mask", queries, keys)
        # In self attention it is enough to give the padding of the keys.
        padding = key_lengths if query_lengths is None and queries is keys else query_lengths
        queries, keys, values = self._tamed(
            (queries, padding), (keys, key_lengths), (values, key_lengths)
        )
        query_lengths = mask_or_all(query_lengths, "query_lengths", queries.shape[0], queries)
        key_lengths = mask_or_all(key_lengths, "key_lengths", keys.shape[0], keys)

        q, k, v = self._project(queries, keys, values)
        if self.rotary and positions is not None:
            q, k = self._rotate(checked_positions(positions, q, k), q, k)
        elif self.rotary:
            q, k = self._rotated(q, k, query_lengths, key_lengths, cu_seqlens)
        if self.event_dispatcher._wants(QKVEvent, self):
            self.event_dispatcher.dispatch(QKVEvent(self, q, k, v))

        attention = self.inner_attention
        if self.causal:
            check_can_be_causal(attention)
            attn_mask = _made_causal(attn_mask, q, k)
        extra = self._extras(queries)
        if cu_seqlens is not None:
            _check_packs(attention)
            extra["cu_seqlens"] = cu_seqlens
        k, v = self._fit_heads(k, v)
        heads = attention(q, k, v, attn_mask, query_lengths, key_lengths, **extra)
        return project(self.out_projection, heads.flatten(2))

    def _rotated(
        self,
        q: Tensor,
        k: Tensor,
        query_lengths: MaskLike,
        key_lengths: MaskLike,
        cu_seqlens: Tensor | None,
    ) -> list[Tensor]:
        q, k = same_batch(q, k)
        packing = checked_cu_seqlens(cu_seqlens, q, k)
        real_keys = padding_and_bias(key_lengths, k, "key_lengths")[0]
        real_queries = padding_and_bias(query_lengths, q, "query_lengths")[0]
        key_positions = token_positions(k, real_keys, packing)
        if real_queries is None and q.shape[1] == k.shape[1]:
            return self._rotate(key_positions, q, k)
        query_positions = token_positions(q, real_queries, packing)
        return self._rotate(query_positions, q) + self._rotate(key_positions, k)


def _check_packs(attention: object) -> None:
    if not getattr(attention, "_packs", False):
        raise ValueError(
            f"cu_seqlens is given, but {type(attention).__name__} cannot keep packed sequences "
            "apart. Pass them as a padded batch, or use a type that states its rule as `attend`."
        )


def _made_causal(mask: BaseMask, q: Tensor, k: Tensor) -> BaseMask:
    """A mask that also hides later tokens. It stays a structure if it was one."""
    length = q.shape[1]
    if length != k.shape[1]:
        raise ValueError(
            f"causal is for self attention, but there are {length} queries and {k.shape[1]} keys."
        )
    pattern = resolve_masks(q, k, mask, None).mask
    if pattern is None:
        return TriangularCausalMask(length, device=q.device)
    earlier = torch.ones(length, length, dtype=torch.bool, device=q.device).tril()
    return mask_or_unspecified(combined(pattern, earlier), "attn_mask", q, k)
