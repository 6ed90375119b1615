"""Softmax attention with both products in bytes. This defines how the kernels round.

| Factor | Bytes | One scale for |
|---|---|---|
| scale · q | Signed, each two neighbours within 127 together | A query |
| k, or k − c | Within ±127 | A key |
| v | Within ±127 | A value |
| exp(score − peak) · v's scale | Unsigned, each two neighbours within 255 together | A tile |

The centre c is the second real key of the sequence. It is taken from each key whose largest entry
that makes smaller, and scale · q·c is added to that key's scores in floats. So a bias of the keys
costs no steps. The first real key, which in a trained decoder is unlike the rest, is its own
centre. The rows of a cache are used as they are.

A tile is what one query has of 64 real keys, counted from the first of the sequence or of the list.
The denominator sums the weights before they are rounded.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import int8
from ..calls import Softmax, accumulation_dtype, sequences
from ._scores import Keys

_TILE, _WEIGHT_STEPS, _SMALLEST_WEIGHTS = 64, 255, 1e-35
_LARGEST_CENTRE = 1e15  # Its product with a query must stay finite.


def rounded_call(call: Softmax) -> Softmax:
    """The call for `ByteKeys`, which finds whole numbers in q, k and v, and floats behind them.

    The first is the scale. A query then has scale · q·c for each of the two centres, a key whether
    each was taken from it, and a value the count of real keys before it.
    """
    wide, width = accumulation_dtype(call.q.dtype), call.q.shape[3]
    q, real = call.q.to(wide) * call.scale, call.key_mask
    real = q.new_ones(call.k.shape[:2], dtype=torch.bool) if real is None else real
    spans = sequences(call.cu_seqlens, real.shape[1])
    ranks = torch.cat([real[:, a:b].cumsum(1) for a, b in spans], 1) - real.long()
    along_centres, are_taken = q.new_zeros(*q.shape[:3], 2), q.new_zeros(*call.k.shape[:3], 2)
    if call.k.dtype is torch.int8:
        (k, k_scales), (v, v_scales) = int8.cache_parts(call.k), int8.cache_parts(call.v)
    else:
        k = call.k.to(wide)
        if k.shape[1]:
            centres = [_centres(k[:, a:b], real[:, a:b]) for a, b in spans if b > a]
            first, second = torch.cat(centres, 1).unbind(3)
            is_first = (real & (ranks == 0))[..., None, None] & (_peaks(k) < _LARGEST_CENTRE)
            k = k.where(~is_first, 0)
            is_nearer = _peaks(k - second) < _peaks(k)
            k = (k - second).where(is_nearer, k)
            are_taken = torch.cat([is_first, is_nearer], 3)
            own = (x[:, :1] if call.cu_seqlens is None else x for x in (first, second))
            group = q.shape[2] // k.shape[2]
            along_centres = torch.stack(
                [(q * x.repeat_interleave(group, 2)).sum(3) for x in own], 3
            )
        (k, k_scales), (v, v_scales) = int8.rounded(k), int8.rounded(call.v.to(wide))
    q, q_scales = int8.rounded(pad(q, (0, width % 2)), in_pairs=True)
    # A value that is not finite reaches only the queries that may see it, through their scores.
    k_scales, v_scales = k_scales.where(~v_scales.isnan(), torch.nan), v_scales.nan_to_num(0)
    parts = (
        (q[..., :width], q_scales, along_centres),
        (k, k_scales, are_taken),
        (v, v_scales, ranks[..., None, None].expand_as(v_scales)),
    )
    q, k, v = (torch.cat([x.to(wide) for x in part], 3) for part in parts)
    return call._replace(q=q, k=k, v=v, scale=1.0)


def _peaks(x: Tensor) -> Tensor:
    return x.abs().amax(3, keepdim=True)


def _centres(k: Tensor, real: Tensor) -> Tensor:
    """(N, S, H, 2, E): those of one sequence, for each of its keys."""
    found = []
    for count in 1, 2:
        is_it = real & (real.cumsum(1) == count)
        key = k.take_along_dim(is_it.byte().argmax(1)[:, None, None, None], 1)
        is_usable = is_it.any(1)[:, None, None, None] & (_peaks(key) < _LARGEST_CENTRE)
        found.append(key.where(is_usable, 0))
    return torch.stack(found, 3).expand(*k.shape[:3], -1, -1)


class ByteKeys(Keys):
    """For a `rounded_call`."""

    def _products(self, q: Tensor) -> Tensor:
        k = self._rows(self.call.k)
        sums = self._times(q[..., :-3], k[..., :-3].mT) * q[..., -3:-2] * self._of_keys(k, -3)
        return sums + q[..., -2:-1] * self._of_keys(k, -2) + q[..., -1:] * self._of_keys(k, -1)

    def _weighted(self, weights: Tensor) -> Tensor:
        v = self._rows(self.call.v)
        weights, count = weights * self._of_keys(v, -2), weights.shape[3]
        ranks = self._of_keys(v, -1).long()
        if self.listed is not None:
            ranks = (self._listed_and_real().cumsum(3) - 1).clamp(min=0)
        # A block may start anywhere. Turning by whole tiles keeps its keys within the slots.
        tiles = count // _TILE + 2
        slots = (ranks % (tiles * _TILE)).expand_as(weights)
        pairs = weights.new_zeros(*weights.shape[:3], tiles * _TILE // 2)
        tops = pairs.scatter_add(3, slots // 2, weights).unflatten(3, (tiles, -1)).amax(4)
        tops = tops.clamp(min=_SMALLEST_WEIGHTS).gather(3, slots // _TILE)
        whole = (weights * (_WEIGHT_STEPS / tops)).round()
        return self._times(whole * (tops / _WEIGHT_STEPS), v[..., :-2])

    def _of_keys(self, rows: Tensor, channel: int) -> Tensor:
        """One channel of `_rows`, to go with scores."""
        if self.listed is not None:
            return rows[..., channel]
        return rows[:, :, None, :, channel].repeat_interleave(self.heads // rows.shape[1], 1)

    def _listed_and_real(self) -> Tensor:
        assert self.listed is not None
        real = self.call.key_mask
        return (self.listed >= 0) & (True if real is None else real[self.samples, self.positions])
