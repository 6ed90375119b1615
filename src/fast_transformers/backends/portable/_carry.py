"""The state, from chunk to chunk. The first axis of every tensor counts the chunks.

A chunk acts on the state as S → M·S + B. Such maps compose, so n chunks take log₂ n levels on
a GPU. A CPU prefers less arithmetic to fewer calls, and takes them in turn.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._support import devices


class Writes(NamedTuple):
    """S ← across · S + keysᵀ (values − erased · S). None is a term that changes nothing."""

    keys: Tensor
    values: Tensor
    erased: Tensor | None = None
    across: Tensor | None = None


class Restarts(NamedTuple):
    """Where packed sequences begin."""

    flags: Tensor  # bool, broadcasts to the states
    states: Tensor | None  # What each begins with, and zeros at other chunks.

    def applied(self, states: Tensor, chunk: int | slice = slice(None)) -> Tensor:
        initial = 0 if self.states is None else self.states[chunk]
        return torch.where(self.flags[chunk], initial, states)


class Carried(NamedTuple):
    before: Tensor  # The state that each chunk reads.
    after: Tensor | list[Tensor]  # The state that each chunk leaves.
    written: Tensor  # values − erased · before

    def all_after(self) -> Tensor:
        return self.after if isinstance(self.after, Tensor) else torch.stack(self.after)


class _Maps(NamedTuple):
    """S → factor · S + term, where S counts as 0 at a restart."""

    factor: Tensor | None  # (E, E); a column stands for a diagonal matrix, and None for 1.
    term: Tensor
    restarts: Tensor | None

    def part(self, chunks: slice) -> "_Maps":
        return _Maps._make(x if x is None else x[chunks] for x in self)

    def times(self, x: Tensor) -> Tensor:
        # Not a factor of 0, which would hand one sequence's NaN to the next.
        x = x if self.restarts is None else torch.where(self.restarts, 0, x)
        if self.factor is None:
            return x
        return self.factor * x if self.factor.shape[-1] == 1 else self.factor @ x

    def after(self, first: "_Maps") -> "_Maps":
        factor = None if first.factor is None else self.times(first.factor)
        restarts = None
        if first.restarts is not None and self.restarts is not None:
            restarts = first.restarts | self.restarts
        return _Maps(factor, self.times(first.term) + self.term, restarts)


def _trajectory(maps: _Maps, state: Tensor) -> Tensor:
    """`state`, then the state after each map. Merging pairs of maps gives every other one."""
    count = maps.term.shape[0]
    first, even = maps.part(slice(0, None, 2)), state[None]
    if count > 1:
        second = maps.part(slice(1, None, 2))
        even = _trajectory(second.after(first.part(slice(count // 2))), state)
    even, last = even.split([(count + 1) // 2, 1 - count % 2])
    both = torch.stack([even, first.times(even) + first.term], 1).flatten(0, 1)
    return both if count % 2 else torch.cat([both, last])


def _in_levels(writes: Writes, state: Tensor, restarts: Restarts | None) -> Carried:
    keys, values, erased, factor = writes
    if erased is not None:
        identity = torch.eye(keys.shape[-1], dtype=keys.dtype, device=keys.device)
        factor = (identity if factor is None else factor * identity) - keys.mT @ erased
    maps = _Maps(factor, keys.mT @ values, None)
    if restarts is not None:
        term = maps.term if restarts.states is None else maps.times(restarts.states) + maps.term
        maps = _Maps(factor, term, restarts.flags)
    states = _trajectory(maps, state)
    before = states[:-1] if restarts is None else restarts.applied(states[:-1])
    return Carried(before, states[1:], values if erased is None else values - erased @ before)


def _in_turn(writes: Writes, state: Tensor, restarts: Restarts | None) -> Carried:
    count = writes.keys.shape[0]
    before, after, written = [], [], []
    chunks = zip(*([None] * count if x is None else x.unbind() for x in writes), strict=True)
    for chunk, (keys, values, erased, across) in enumerate(map(Writes._make, chunks)):
        state = state if restarts is None else restarts.applied(state, chunk)
        before.append(state)
        written.append(values if erased is None else values - erased @ state)
        update = keys.mT @ written[-1]
        state = update + state if across is None else update.addcmul(across, state)
        after.append(state)
    values = writes.values if writes.erased is None else torch.stack(written)
    return Carried(torch.stack(before), after, values)


def carry(writes: Writes, state: Tensor, restarts: Restarts | None) -> Carried:
    """Takes `state` through the chunks."""
    keys, values, erased, across = writes
    if erased is None and across is None and restarts is None:
        states = torch.cat([state[None], keys.mT @ values]).cumsum(0)
        return Carried(states[:-1], states[1:], values)
    in_levels = devices.in_bulk(keys) and keys.shape[0] > 1
    return (_in_levels if in_levels else _in_turn)(writes, state, restarts)
