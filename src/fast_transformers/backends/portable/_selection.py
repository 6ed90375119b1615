"""The operators that choose keys and clusters. None has a gradient."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._support import devices
from ..._support.autocast import without_autocast
from ..calls import HashBits, KMeans, TopKeys
from ._blocks import blocks
from ._scores import block_scores

_CPU_DISTANCES = 1 << 22  # In one block.


def top_keys(call: TopKeys) -> tuple[Tensor]:
    scoring = call.scoring()
    pieces = []
    with without_autocast(call.q):
        for block in blocks(scoring):
            scores = block_scores(scoring, block)
            best, positions = scores.topk(min(call.top, scores.shape[3]), sorted=False)
            positions = torch.where(best == -torch.inf, -1, positions)
            pieces.append(pad(positions, (0, call.top - positions.shape[3]), value=-1))
    return (torch.cat(pieces, 2),)


def _pack(bits: Tensor) -> Tensor:
    """Bool (..., at most 64) to int64 (...), lowest bit first."""
    return (bits.long() << torch.arange(bits.shape[-1], device=bits.device)).sum(-1)


def _signs(words: Tensor) -> Tensor:
    """Int64 (...) to ±1 (..., 64), so that a dot product is 64 − 2 · the Hamming distance."""
    return ((words[..., None] >> torch.arange(64, device=words.device)) & 1).float() * 2 - 1


def hash_bits(call: HashBits) -> tuple[Tensor]:
    with without_autocast(call.x):
        projections = call.x.to(call.planes.dtype) @ call.planes[:, :-1].mT
    return (_pack(projections > call.planes[:, -1]).contiguous(),)


def kmeans(call: KMeans) -> tuple[Tensor, Tensor, Tensor]:
    batch, heads, clusters = call.centroids.shape
    signs = _signs(call.hashes)
    real = torch.ones_like(call.hashes, dtype=torch.bool)
    real = real if call.real is None else real & call.real[:, None]
    ballots = signs[..., : call.bits].int() * real[..., None]
    step = max(1, devices.budget(signs, _CPU_DISTANCES) // max(1, batch * heads * clusters))

    def assign(centroids: Tensor) -> tuple[Tensor, Tensor]:
        targets = _signs(centroids).mT
        groups = torch.cat([(part @ targets).argmax(3) for part in signs.split(step, 2)], 2)
        return groups, centroids.new_zeros(centroids.shape).scatter_add(2, groups, real.long())

    centroids = call.centroids.clone(memory_format=torch.contiguous_format)
    groups, counts = assign(centroids)
    for restart in call.restarts:
        votes = ballots.new_zeros(batch, heads, clusters, call.bits)
        votes = votes.scatter_add(2, groups[..., None].expand_as(ballots), ballots)
        centroids = torch.where(counts > 0, _pack(votes > 0), restart)
        groups, counts = assign(centroids)
    return torch.where(real, groups, -1).contiguous(), counts, centroids
