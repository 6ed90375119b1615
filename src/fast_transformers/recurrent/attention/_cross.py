"""Attention from one token to a memory that stays the same."""

from torch import Tensor

from ...attention._base import InnerAttention
from ...attention._features import FeatureAttention
from ...attention._masks import MaskLike, Masks, padding_mask
from ...attention._scan import State
from ...attention._softmax import ExactSoftmax
from .._steps import check_batch, check_token


class _RecurrentCross(InnerAttention):
    def forward(
        self,
        query: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        key_lengths: MaskLike,
        state: State | None = None,
    ) -> tuple[Tensor, State]:
        """One step: query is (N, H, E). A state replaces keys and values, (N, S, H, ·)."""
        check_token("query", query, 3)
        output, state = self._read(query.unsqueeze(1), keys, values, key_lengths, state, True)
        return output.squeeze(1), state

    def prefill(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        key_lengths: MaskLike,
        state: State | None = None,
    ) -> tuple[Tensor, State]:
        """The steps for queries (N, L, H, E) at once."""
        return self._read(queries, keys, values, key_lengths, state, False)

    def _read(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        key_lengths: MaskLike,
        state: State | None,
        is_step: bool,
    ) -> tuple[Tensor, State]:
        raise NotImplementedError


class RecurrentCrossFullAttention(ExactSoftmax, _RecurrentCross):
    """The state is [keys (N, S, H, E), values (N, S, H, D)]; key_lengths is read at every step."""

    def _read(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        key_lengths: MaskLike,
        state: State | None,
        is_step: bool,
    ) -> tuple[Tensor, State]:
        if state is not None:
            check_batch(state, queries)
        keys, values = _memory(keys, values) if state is None else state
        masks = Masks(False, padding_mask(key_lengths, keys, "key_lengths"), None)
        layout = _keys_then_heads if is_step else None
        return self._attend(queries, keys, values, masks, event_layout=layout), [keys, values]


class RecurrentCrossLinearAttention(FeatureAttention, _RecurrentCross):
    """The state is [Σ v φ(k)ᵀ (N, H, D, F), Σ φ(k) (N, H, F)]; key_lengths is read only once."""

    def _read(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        key_lengths: MaskLike,
        state: State | None,
        is_step: bool,
    ) -> tuple[Tensor, State]:
        if state is None:
            keys, values = _memory(keys, values)
            key_mask = padding_mask(key_lengths, keys, "key_lengths")
            output, (sums, norms) = self._scan(queries, keys, values, key_mask, keep_state=True)
            return output, [sums.mT, norms]
        check_batch(state, queries)
        sums, norms = state
        # No further keys: the queries only read the sums.
        batch, heads, width, _ = sums.shape
        q = self.feature_map.forward_queries(queries)
        k = q.new_empty(batch, 0, heads, q.shape[3])
        v = queries.new_empty(batch, 0, heads, width)
        output, _ = self._scan_features(q, k, v, [sums.mT, norms], False, eps=self.eps)
        return output, [sums, norms]


def _memory(keys: Tensor | None, values: Tensor | None) -> tuple[Tensor, Tensor]:
    if keys is None or values is None:
        raise ValueError("keys or values is None, but without a state both are needed.")
    return keys, values


def _keys_then_heads(weights: Tensor) -> Tensor:
    return weights.squeeze(2).transpose(1, 2)
