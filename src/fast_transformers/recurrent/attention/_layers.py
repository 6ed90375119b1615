"""AttentionLayer, token by token. The constructors and the children are the same."""

from typing import Any

import torch
from torch import Tensor

from ..._layers.dense import project
from ..._layers.projections import Projections
from ..._masks.objects import MaskLike
from ...attention import AttentionLayer
from ...functional.rotary import token_positions
from ..cohorts import Cohorts, Packed
from ..states import as_count
from ..steps import (
    check_batch,
    check_token,
    memory_lengths,
    prefill,
    real_tokens,
    state_or_memory,
    stepped,
)
from ..stored import Reading
from ..twin import twin_of


@twin_of(AttentionLayer)
class RecurrentAttentionLayer(Projections):
    """Self attention for one token.

    Its state is that of the inner attention. With `rotary`, the count of real tokens so far,
    int64 (N,), comes after it.
    """

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, state: Any = None, memory: Any = None
    ) -> tuple[Tensor, Any]:
        """One step on (N, d_model) tensors. `memory` is a deprecated name for `state`."""
        check_token("query", query, 2)
        state = state_or_memory(state, memory)
        q, k, v = self._project(query, key, value)
        if isinstance(state, Cohorts):
            heads, state = state.run(self._attend_once, query, q, k, v)
        else:
            heads, state = self._attend_once(query, q, k, v, state)
        return project(self.out_projection, heads.flatten(1)), state

    def _attend_once(
        self, query: Tensor, q: Tensor, k: Tensor, v: Tensor, state: Any
    ) -> tuple[Tensor, Any]:
        if self.rotary:
            state, seen = _split_position(state, query)
            q, k = self._rotate(seen, q, k)
        attention = self.inner_attention
        k, v = self._fit_heads(k, v)
        heads, state = attention(q, k, v, state, **self._extras(query))
        return heads, [*state, seen + 1] if self.rotary else state

    def prefill(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        state: Any = None,
        *,
        length_mask: MaskLike = None,
    ) -> tuple[Tensor, Any]:
        """The steps for (N, L, d_model) tensors at once."""
        self._check_sequences(queries=queries, keys=keys, values=values)
        real = real_tokens(length_mask, queries)
        if result := stepped(self, (queries, keys, values), (), state, real):
            return result
        queries, keys, values = self._tamed((queries, real), (keys, real), (values, real))
        q, k, v = self._project(queries, keys, values)
        if isinstance(state, Packed):
            heads, state = state.run(self._attend, queries, q, k, v)
        else:
            heads, state = self._attend(queries, q, k, v, state, real)
        return project(self.out_projection, heads.flatten(2)), state

    def _attend(
        self, queries: Tensor, q: Tensor, k: Tensor, v: Tensor, state: Any, real: Tensor | None
    ) -> tuple[Tensor, Any]:
        counts = self.rotary and not isinstance(state, Reading)
        if counts:
            state, seen = _split_position(state, queries)
            q, k = self._rotate(seen[:, None] + token_positions(q, real), q, k)
        elif self.rotary:
            q, k = self._rotate(state.positions, q, k)
        attention = self.inner_attention
        k, v = self._fit_heads(k, v)
        extra = self._extras(queries)
        heads, state = prefill(attention, (q, k, v), (), state, real, **extra)
        if counts:
            state = [*state, as_count(seen + q.shape[1]) if real is None else seen + real.sum(1)]
        return heads, state


def _split_position(state: Any, x: Tensor) -> tuple[Any, Tensor]:
    if state is None:
        return None, x.new_zeros(x.shape[0], dtype=torch.int64)
    *inner, seen = state
    if seen.dtype != torch.int64:
        raise ValueError("state holds no positions, so it is not from a model with rotary=True.")
    check_batch([seen], x)
    return inner, seen


@twin_of(AttentionLayer, "cross")
class RecurrentCrossAttentionLayer(Projections):
    """Attention from one token to a memory, which is projected only when there is no state yet."""

    def forward(
        self, query: Tensor, keys: Tensor, values: Tensor, key_lengths: MaskLike, state: Any = None
    ) -> tuple[Tensor, Any]:
        """One step: query is (N, d_model), keys and values are (N, S, d_model_keys)."""
        check_token("query", query, 2)
        q = self._project_queries(query)
        context = self._context(keys, values, key_lengths, state)
        heads, state = self.inner_attention(q, *context, state=state)
        return project(self.out_projection, heads.flatten(1)), state

    def prefill(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        key_lengths: MaskLike,
        state: Any = None,
    ) -> tuple[Tensor, Any]:
        """The steps for queries (N, L, d_model) at once."""
        self._check_sequences(queries=queries)
        if result := stepped(self, (queries,), (keys, values, key_lengths), state):
            return result
        q = self._project_queries(queries)
        context = self._context(keys, values, key_lengths, state)
        heads, state = prefill(self.inner_attention, (q,), context, state, by_name=["state"])
        return project(self.out_projection, heads.flatten(2)), state

    def _context(
        self, keys: Tensor | None, values: Tensor | None, key_lengths: MaskLike, state: Any
    ) -> tuple[Tensor | None, Tensor | None, MaskLike]:
        """The inner attention's keys, values and key_lengths."""
        key_lengths = memory_lengths(key_lengths, keys)
        if state is not None:
            return None, None, key_lengths
        if keys is None or values is None:
            raise ValueError("The memory is None, but the first step needs it: there is no state.")
        if self.rotary or self.causal:
            option = "rotary" if self.rotary else "causal"
            raise ValueError(f"{option} is for self attention, not RecurrentCrossAttentionLayer.")
        self._check_sequences(keys=keys, values=values)
        memory = self._tamed((keys, key_lengths), (values, key_lengths))
        return *self._fit_heads(*self._project_memory(*memory)), key_lengths
