"""The scores of one block of queries, and the average of the values under their weights."""

from functools import reduce
from operator import and_
from typing import Any

import torch
from torch import Tensor

from ..calls import Softmax, accumulation_dtype
from ._blocks import Block
from ._dropout import random_bits


class Keys:
    """The keys of a block's queries: one run for all of them, or a list for each."""

    def __init__(self, call: Softmax, block: Block) -> None:
        self.call, device = call, call.q.device
        self.batch, self.length, self.heads, _ = call.q.shape
        self.queries = (torch.arange(self.length, device=device) + block.rows.start)[:, None]
        self.samples = torch.arange(self.batch, device=device)[:, None, None, None]
        self.head_numbers = torch.arange(self.heads, device=device)[:, None, None]
        self.listed = None
        self.positions = torch.arange(call.k.shape[1], device=device) + block.columns.start
        self.chosen = _chosen(call, block) if call.has_several_groups else None
        if call.groups is not None and call.indices is not None and self.chosen is None:
            count = call.indices.shape[2]
            if count == 0 or call.k.shape[1] == 0:
                self.listed = call.indices.new_zeros(self.batch, self.heads, self.length, 0)
            else:
                groups = call.groups[..., None]
                listed = call.indices.take_along_dim(groups.clamp(0, count - 1), 2)
                self.listed = torch.where((groups >= 0) & (groups < count), listed, -1)
            self.positions = self.listed.clamp(min=0)
        self.unmasked = None
        if call.mask is not None:
            is_bool = call.mask.dtype == torch.bool
            self.unmasked = self._select(call.mask if is_bool else call.mask != -torch.inf)

    def _rows(self, x: Tensor) -> Tensor:
        """Keys or values, wide and with padding zeroed: (N,G,S,·), or (N,H,L,K,·) if listed."""
        real = self.call.key_mask
        if self.listed is None:
            x = x if real is None else torch.where(real[:, :, None, None], x, 0)
            if self.unmasked is not None:
                seen = self.unmasked.any(2)
                if seen.shape[1] != 1:
                    seen = seen.unflatten(1, (x.shape[2], self.heads // x.shape[2])).any(2)
                x = torch.where(seen.mT[..., None], x, 0)
            return x.transpose(1, 2).to(accumulation_dtype(x.dtype))
        # Not x[...], whose gradient is summed by racing threads and so differs from run to run.
        key_heads, width = x.shape[2:]
        positions = self.positions.unflatten(1, (key_heads, self.heads // key_heads)).flatten(2)
        x = x.transpose(1, 2).gather(2, positions[..., None].expand(-1, -1, -1, width))
        x = x.reshape(*self.positions.shape, width)
        used = self.listed >= 0
        used = used if real is None else used & real[self.samples, self.positions]
        used = used if self.unmasked is None else used & self.unmasked
        return torch.where(used[..., None], x, 0).to(accumulation_dtype(x.dtype))

    def _times(self, left: Tensor, right: Tensor) -> Tensor:
        """(N,H,L,A) times the rows of the matching key head."""
        if self.listed is not None:
            return (left.unsqueeze(3) @ right).squeeze(3)
        key_heads = right.shape[1]
        grouped = left.unflatten(1, (key_heads, self.heads // key_heads))
        return torch.einsum("ngrla,ngab->ngrlb", grouped, right).flatten(1, 2)

    def _select(self, mask: Tensor) -> Tensor:
        """The entries of a 4-D mask that belong to these keys."""
        if self.listed is None:
            return mask
        full = mask.expand(self.batch, self.heads, self.length, self.call.k.shape[1])
        return full.gather(3, self.positions)

    def _allowed(self) -> Tensor | None:
        call = self.call
        rules = [] if self.listed is None else [self.listed >= 0]
        if self.chosen is not None:
            rules.append(self.chosen)
        if call.first is not None:
            rules.append(self.positions >= self.queries + call.first)
        if call.last is not None:
            rules.append(self.positions <= self.queries + call.last)
        if call.key_mask is not None:
            rules.append(self._select(call.key_mask[:, None, None]))
        if self.unmasked is not None:
            rules.append(self.unmasked)
        return reduce(and_, rules) if rules else None

    def scores(self) -> Tensor:
        """(N,H,L,keys), wide; −inf where a key is not allowed."""
        call, allowed = self.call, self._allowed()
        q = call.q.transpose(1, 2).to(accumulation_dtype(call.q.dtype)) * call.scale
        if call.sinks is not None and allowed is not None:
            # A sink hides from the backward pass that a row is empty, and its query may be NaN.
            q = torch.where(allowed.any(-1, keepdim=True), q, 0)
        scores = self._products(q)
        if call.softcap is not None:
            scores = (scores / call.softcap).tanh() * call.softcap
        if call.alibi is not None:
            distances = (self.queries + call.offset - self.positions).abs()
            scores = scores - call.alibi[:, None, None] * distances
        if call.distance_bias is not None:
            radius = call.distance_bias.shape[1] // 2
            distances = (self.positions - self.queries - call.offset).clamp(-radius, radius)
            scores = scores + call.distance_bias[self.head_numbers, distances + radius]
        if call.mask is not None and call.mask.dtype != torch.bool:
            scores = scores + self._select(call.mask)
        if call.self_bias:
            scores = torch.where(self.positions == self.queries, scores + call.self_bias, scores)
        return scores if allowed is None else torch.where(allowed, scores, -torch.inf)

    def average(self, weights: Tensor, origins: Tensor | None) -> Tensor:
        """(N,H,L,D): the weights, after dropout, times the values.

        `origins` (N,3) says where samples that are tiles came from: sample, first query, first key.
        """
        call = self.call
        if call.seed is not None:
            samples, queries, keys = self.samples, self.queries, self.positions
            if origins is not None:
                samples, first_query, first_key = origins.T[..., None, None, None]
                queries, keys = queries + first_query, keys + first_key
            bits = random_bits(call.seed, samples * self.heads + self.head_numbers, queries, keys)
            weights = weights * (bits >= call.dropout_threshold) * call.dropout_gain
        return self._weighted(weights)

    def _products(self, q: Tensor) -> Tensor:
        return self._times(q, self._rows(self.call.k).mT)

    def _weighted(self, weights: Tensor) -> Tensor:
        return self._times(weights, self._rows(self.call.v))


def _chosen(call: Any, block: Block) -> Tensor:
    """Bool (N,H,L,keys): several groups as a mask, which is faster here than gathering them."""
    count, keys = call.indices.shape[2], call.k.shape[1]
    places = call.indices - block.columns.start
    places = places.where((call.indices >= 0) & (places >= 0) & (places < keys), keys)
    numbers = torch.arange(count, device=places.device)[:, None].expand_as(places)
    owners = places.new_full((*places.shape[:2], keys + 1), count + 1)
    owners = owners.scatter(2, places.flatten(2), numbers.flatten(2))[:, :, None, :keys]
    groups = call.groups.where((call.groups >= 0) & (call.groups < count), count)
    taken = groups.new_zeros(*groups.shape[:3], count + 2, dtype=torch.bool).scatter(
        3, groups, True
    )
    return taken.take_along_dim(owners, 3)  # type: ignore[no-any-return]


def block_scores(call: Softmax, block: Block) -> Tensor:
    """The masked scores (N,H,rows,columns) of one block of a whole call."""
    return Keys(block.of(call), block).scores()
