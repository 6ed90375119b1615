"""Attention from one token to a memory that stays the same."""

from typing import Any

import torch
from torch import Tensor

from ..._layers.masks import MaskLike, Masks, is_unspecified, padding_mask
from ...attention import Context, FullAttention, InnerAttention, LinearAttention
from ...feature_maps.base import FeatureMap
from ...functional import linear_attention
from ..steps import PADDING, check_batch, check_token, real_tokens, with_padding
from ..twin import twin_of
from ._continuation import State


class _Memory(Context):
    """Linear attention leaves the memory's sums here, or reads those that an earlier call left."""

    def __init__(self, real: Tensor | None, is_step: bool, sums: State | None = None) -> None:
        super().__init__(Masks(False, real, None))
        self._is_step, self.sums = is_step, sums

    def _for_listeners(self, weights: Tensor) -> Tensor:
        return weights.squeeze(2).transpose(1, 2) if self._is_step else weights

    def _draw(self, feature_map: FeatureMap, device: torch.device) -> None:
        if self.sums is None:
            super()._draw(feature_map, device)

    def _linear(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        if self.sums is not None:
            return super()._linear(q, k, v, state=self.sums, **options)
        y, sums = linear_attention(q, k, v, return_state=True, **self._tokens(), **options)
        self.sums = list(sums)
        return y


class _RecurrentCross(InnerAttention):
    _step_helpers = (_Memory,)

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
            context = _Memory(padding_mask(key_lengths, keys, "key_lengths"), is_step)
            y = self.attend(queries, keys, values, context)
            assert context.sums is not None
            return y, [context.sums[0].transpose(2, 3), context.sums[1]]
        check_batch(state, queries)
        sums, norms = state
        # No further keys: the queries only read the sums.
        batch, heads, width, _ = sums.shape
        k = queries.new_empty(batch, 0, heads, queries.shape[3])
        v = queries.new_empty(batch, 0, heads, width)
        context = _Memory(None, is_step, [sums.transpose(2, 3), norms])
        return self.attend(queries, k, v, context), [sums, norms]


def _memory(keys: Tensor | None, values: Tensor | None) -> tuple[Tensor, Tensor]:
    if keys is None or values is None:
        raise ValueError("keys or values is None, but without a state both are needed.")
    return keys, values
