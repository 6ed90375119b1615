"""Softmax self attention over a cache of keys and values."""

import torch
from torch import Tensor

from ...attention._masks import MaskLike, Masks
from ...attention._scan import State
from ...attention._softmax import ExactSoftmax, LocalWindow
from .._steps import check_batch, check_token, real_tokens, state_or_memory
from ._cache import extend


class _CachedSoftmax(ExactSoftmax):
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        state: State | None = None,
        memory: State | None = None,
    ) -> tuple[Tensor, State]:
        """One step on (N, H, ·) tensors. `memory` is a deprecated name for `state`."""
        check_token("query", query, 3)
        state = self._append(state_or_memory(state, memory), key.unsqueeze(2), value.unsqueeze(2))
        output = self._read(query.unsqueeze(1), state, is_step=True)
        return output.squeeze(1), self._trim(state)

    def prefill(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        state: State | None = None,
        *,
        length_mask: MaskLike = None,
    ) -> tuple[Tensor, State]:
        """The steps for (N, L, H, ·) tensors at once."""
        real = real_tokens(length_mask, keys)
        state = self._append(state, keys.transpose(1, 2), values.transpose(1, 2), real)
        return self._read(queries, state), state

    def _append(
        self, state: State | None, keys: Tensor, values: Tensor, real: Tensor | None = None
    ) -> State:
        if state is None:
            # Copies, so that the caller may reuse its tensors.
            cache = [x.clone(memory_format=torch.contiguous_format) for x in (keys, values)]
            return cache if real is None else [*cache, real.clone()]
        _check_cache(state, keys, values)
        cache = [self._extend(state[0], keys), self._extend(state[1], values)]
        if real is None and len(state) == 2:
            return cache
        earlier = state[2] if len(state) == 3 else _all_real(state[0])
        return [*cache, torch.cat([earlier, _all_real(keys) if real is None else real], dim=1)]

    def _read(self, queries: Tensor, state: State, is_step: bool = False) -> Tensor:
        """Attend from the last positions of the cache."""
        return self._attend(
            queries,
            state[0].transpose(1, 2),
            state[1].transpose(1, 2),
            Masks(not is_step, state[2] if len(state) == 3 else None, None),
            offset=state[0].shape[2] - queries.shape[1],
            event_layout=_without_query_axis if is_step else None,
        )

    def _extend(self, cache: Tensor, new: Tensor) -> Tensor:
        return extend(cache, new)

    def _trim(self, state: State) -> State:
        return state


class RecurrentFullAttention(_CachedSoftmax):
    """Causal FullAttention, token by token.

    The state is [keys (N, H, T, E), values (N, H, T, D)]. After a padded prompt, a bool (N, T)
    mask of the real ones follows.
    """


class RecurrentLocalAttention(LocalWindow, _CachedSoftmax):
    """Causal LocalAttention, token by token.

    The state is RecurrentFullAttention's, cut to the last local_context // 2 + 1 real tokens.
    """

    def prefill(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        state: State | None = None,
        *,
        length_mask: MaskLike = None,
    ) -> tuple[Tensor, State]:
        real = real_tokens(length_mask, keys)
        joined = self._append(state, keys.transpose(1, 2), values.transpose(1, 2), real)
        packed = joined if real is None else _padding_first(joined)
        if real is None or state is None:
            output = self._read(queries, joined)
        else:
            # Padding between the cache and the new tokens must not use up the window.
            order = _order(real)[:, :, None, None]
            output = self._read(queries.take_along_dim(order, dim=1), packed)
            output = output.take_along_dim(order.argsort(dim=1), dim=1)
        # Copies, since views would keep the whole prompt alive.
        return output, [x.clone() for x in self._trim(packed)]

    def _extend(self, cache: Tensor, new: Tensor) -> Tensor:
        return torch.cat([cache, new], dim=2)

    def _trim(self, state: State) -> State:
        kept = self.window()[0] + 1
        keys, values, *real = state
        return [_last(keys, 2, kept), _last(values, 2, kept), *[_last(x, 1, kept) for x in real]]


def _last(x: Tensor, dim: int, count: int) -> Tensor:
    """The last `count` entries along `dim`, or all if there are fewer."""
    size = x.shape[dim]
    if torch.compiler.is_compiling():
        # A slice would tie the graph to whether the cache has filled its window yet.
        count = torch.sym_min(count, size)
        return x.index_select(dim, torch.arange(count, device=x.device) + (size - count))
    return x if size <= count else x.narrow(dim, size - count, count)


def _check_cache(state: State, keys: Tensor, values: Tensor) -> None:
    if len(state) not in (2, 3):
        raise ValueError(f"state has {len(state)} entries, but must be [keys, values].")
    check_batch(state, keys)
    for cache, new in ((state[0], keys), (state[1], values)):
        if cache.dim() != 4 or cache.shape[1] != new.shape[1] or cache.shape[3] != new.shape[3]:
            raise ValueError(
                f"state holds a tensor of {tuple(cache.shape)}, but this attention keeps "
                f"(N, {new.shape[1]}, T, {new.shape[3]})."
            )


def _all_real(cache: Tensor) -> Tensor:
    return cache.new_ones(cache.shape[0], cache.shape[2], dtype=torch.bool)


def _order(real: Tensor) -> Tensor:
    """The permutation that moves padding to the front and keeps the real tokens in order."""
    return real.to(torch.uint8).argsort(dim=1, stable=True)


def _padding_first(state: State) -> State:
    keys, values, real = state
    order = _order(real)
    moved = [x.take_along_dim(order[:, None, :, None], dim=2) for x in (keys, values)]
    return [*moved, real.gather(1, order)]


def _without_query_axis(weights: Tensor) -> Tensor:
    return weights.squeeze(2)
