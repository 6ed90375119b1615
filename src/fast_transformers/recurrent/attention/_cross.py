"""Attention from one token to a memory that stays the same."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._masks.lengths import padding_mask
from ..._masks.objects import MaskLike, is_unspecified
from ..._masks.resolving import Masks
from ...attention import Context, FullAttention, InnerAttention, LinearAttention
from ...feature_maps.base import FeatureMap
from ...functional import linear_attention
from ..steps import PADDING, check_batch, check_token, real_tokens, stepped, with_padding
from ..stored import Reading
from ..twin import twin_of
from ._continuation import State
from ._features import carried


class _Memory(Context):
    """Linear attention leaves the memory's sums here, or reads those that an earlier call left."""

    def __init__(self, real: Tensor | None, is_step: bool, state: State | None = None) -> None:
        super().__init__(Masks(False, real, None))
        self._is_step, state = is_step, state or []
        self.sums, self.features = list(state[:2]), list(state[2:])

    def _for_listeners(self, weights: Tensor) -> Tensor:
        return weights.squeeze(2).transpose(1, 2) if self._is_step else weights

    def _drawn(self, feature_map: FeatureMap, q: Tensor) -> FeatureMap:
        if not self.sums:
            super()._drawn(feature_map, q)
        feature_map, self.features, _ = carried(feature_map, self.features, q.shape[0])
        return feature_map

    def _linear(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        if self.sums:
            state = self.sums[0].transpose(2, 3), self.sums[1]
            return super()._linear(q, k, v, state=state, **options)
        y, (sums, norms) = linear_attention(q, k, v, return_state=True, **self._tokens(), **options)
        self.sums = [sums.transpose(2, 3), norms]
        return y


class _RecurrentCross(InnerAttention):
    _step_helpers = (_Memory,)
    #: The output and the state for (queries, keys, values, key_lengths, state, is_step).
    _read: Callable[..., tuple[Tensor, State]]

    def forward(  # type: ignore[override]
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
        memory = keys, values, key_lengths
        return stepped(self, (queries,), memory, state) or self._read(
            queries, *memory, state, False
        )


@twin_of(FullAttention, "cross")
class RecurrentCrossFullAttention(_RecurrentCross, FullAttention):
    """The state is [keys (N, S, H, E), values (N, S, H, D)].

    A step that leaves key_lengths out keeps the padding of the step before.
    """

    _was_padded = False  # At the last call that said.

    def _read(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        key_lengths: MaskLike,
        state: State | None,
        is_step: bool,
    ) -> tuple[Tensor, State]:
        if isinstance(self.alibi, Tensor) or self.alibi:
            raise ValueError("alibi is for self attention: a step does not know its position here.")
        if isinstance(state, Reading):  # It has the keys and values.
            return self.attend(queries, queries, queries, state), state
        if state is not None:
            check_batch(state, queries)
        keys, values = _memory(keys, values) if state is None else state
        if state is None or not is_unspecified(key_lengths):
            real = real_tokens(key_lengths, keys, "key_lengths")
            keys, self._was_padded = with_padding(keys, real), real is not None
        elif self._was_padded and not hasattr(keys, PADDING):
            raise ValueError(
                "memory_length_mask is missing, and this state no longer knows its padding. Pass "
                "the mask, or reorder states with utils.reorder_state."
            )
        else:
            real = getattr(keys, PADDING, None)
        return self.attend(queries, keys, values, _Memory(real, is_step)), [keys, values]


@twin_of(LinearAttention, "cross")
class RecurrentCrossLinearAttention(_RecurrentCross, LinearAttention):
    """The state is [Σ v φ(k)ᵀ (N, H, D, F), Σ φ(k) (N, H, F)], then any random features.

    key_lengths is read only once.
    """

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
            real = padding_mask(key_lengths, keys, "key_lengths")
        else:  # No further keys: the queries only read the sums.
            check_batch(state, queries)
            batch, heads, width, _ = state[0].shape
            keys = queries.new_empty(batch, 0, heads, queries.shape[3])
            values, real = queries.new_empty(batch, 0, heads, width), None
        context = _Memory(real, is_step, state)
        return self.attend(queries, keys, values, context), [*context.sums, *context.features]


def _memory(keys: Tensor | None, values: Tensor | None) -> tuple[Tensor, Tensor]:
    if keys is None or values is None:
        raise ValueError("keys or values is None, but without a state both are needed.")
    return keys, values
