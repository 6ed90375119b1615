"""The operators that choose keys and clusters. None has a gradient."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._support import devices
from ..._support.autocast import without_autocast
from ..calls import HashBits, KMeans, TopBlocks, TopKeys, accumulation_dtype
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


def _centres(call: TopBlocks) -> Tensor:
    """(N, C, G, centres, E)."""
    members, real = call.members, (call.members >= 0)[:, :, None, :, None]
    keys: Tensor = call.k.take_along_dim(members.clamp(min=0).flatten(1)[..., None, None], 1)
    keys = keys.unflatten(1, members.shape[1:]).transpose(2, 3).where(real, 0)
    keys = keys.to(accumulation_dtype(keys.dtype))

    def mean(owned: Tensor) -> Tensor:
        return keys.where(owned, 0).sum(3, True) / owned.sum(3, True).clamp(min=1)

    def distances(point: Tensor) -> Tensor:
        return (keys - point).square().sum(4, True).where(real, -1)

    seeds, to_seeds, uncovered = [], [], distances(mean(real))
    for _ in range(call.centres):
        seeds.append(keys.take_along_dim(uncovered.argmax(3, True), 3))
        to_seeds.append(distances(seeds[-1]))
        uncovered = uncovered.minimum(to_seeds[-1])
    owners = torch.stack(to_seeds).argmin(0).where(real, -1)
    return torch.cat(
        [mean(owners == c).where((owners == c).any(3, True), x) for c, x in enumerate(seeds)], 3
    )


def top_blocks(call: TopBlocks) -> tuple[Tensor]:
    q, members, wide = call.q, call.members, accumulation_dtype(call.q.dtype)
    centres = _centres(call).repeat_interleave(q.shape[2] // call.k.shape[2], 2)
    numbers, pieces = torch.arange(members.shape[1], device=q.device), []
    step = max(1, devices.budget(q, _CPU_DISTANCES) // max(1, centres.shape[:4].numel()))
    for rows, spans in zip(q.split(step, 1), call.spans.split(step, 1), strict=True):
        first, own, last = spans[:, None].split(1, 3)
        with without_autocast(q):
            scores = torch.einsum("nlhe,nchre->nhlcr", rows.to(wide), centres).amax(4)
        forced = (numbers == first) | ((numbers - own).abs() <= call.recent)
        scores = scores.nan_to_num(torch.finfo(wide).max).where(~forced, torch.inf)
        scores = scores.where((numbers >= first) & (numbers <= last), -torch.inf)
        ranks, order = (x[..., : call.top] for x in scores.sort(descending=True, stable=True))
        order = order.where(ranks > -torch.inf, -1)
        pieces.append(pad(order, (0, call.top - order.shape[3]), value=-1))
    return (torch.cat(pieces, 2).contiguous(),)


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
