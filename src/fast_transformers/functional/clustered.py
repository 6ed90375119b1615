"""Clustered attention (Vyas et al. 2020): similar queries share the work of their mean.

q is (N,L,H,E), k (N,S,G,E) and v (N,S,G,D). C is the number of clusters.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._support.autocast import without_autocast
from .._support.torch_internals.tensors import unobserved
from .checks import accumulation_dtype, autocast_inputs, checked_qkv, fold_scale
from .groups import group_sums, spread
from .padding import without_padding
from .selection import hamming_kmeans, hash_bits, top_keys
from .softmax import gathered_attention, softmax_attention


class Clusters(NamedTuple):
    """The clusters of the queries, for each sample and head."""

    groups: Tensor  # int64 (N,H,L); -1 for a padded query
    means: Tensor  # (N,C,H,E); 0 for an empty cluster


def initial_centroids(hashes: Tensor, real: Tensor | None, count: int) -> Tensor:
    """(N,H,count): the hashes (N,H,L) at distinct random real positions, repeated if too few.

    One draw ranks the first, second, ... real token of every sample. A sample's choice then
    depends neither on the rest of its batch nor on which side it is padded.
    """
    batch, heads, length = hashes.shape
    if length == 0:
        return hashes.new_zeros(batch, heads, count)
    luck = torch.rand(length, dtype=torch.float32, device=hashes.device)
    real = hashes.new_ones(1, length, dtype=torch.bool) if real is None else real
    ranked = luck[real.cumsum(1) - 1].where(real, -1).argsort(descending=True, stable=True)
    turns = torch.arange(count, device=hashes.device) % real.sum(1, keepdim=True).clamp(min=1)
    return hashes.gather(2, ranked.gather(1, turns)[:, None].expand(batch, heads, count))


def random_planes(bits: int, width: int, hash_bias: bool, device: torch.device) -> Tensor:
    """(bits, E+1): each row is standard normal, and runs of E rows have orthogonal normals.

    Independent planes often nearly coincide, and so waste bits.
    """
    planes = torch.randn(bits, width + 1, dtype=torch.float32, device=device)
    normals = [
        torch.linalg.qr(run.T).Q.T * run.norm(dim=1, keepdim=True)
        for run in planes[:, :-1].split(width or bits)
    ]
    return torch.cat([torch.cat(normals), planes[:, -1:] * hash_bias], 1) if width else planes


def _centred(q: Tensor, real: Tensor | None) -> Tensor:
    """A trained head's queries share a large mean, and most planes would miss them all."""
    q = without_padding(q.detach(), real).to(accumulation_dtype(q.dtype))
    count = q.shape[1] if real is None else real.sum(1).clamp(min=1).view(-1, 1, 1, 1)
    return q - q.sum(1, keepdim=True) / count


def cluster_queries(
    q: Tensor, real: Tensor | None, *, clusters: int, iterations: int, bits: int, hash_bias: bool
) -> Clusters:
    """Hash the real queries with random planes, and run k-means on the hashes."""
    (q,) = autocast_inputs(q)
    _, length, _, width = q.shape
    clusters = min(clusters, max(length, 1))
    planes = random_planes(bits, width, hash_bias, q.device)
    hashes = hash_bits(_centred(q, real), planes).transpose(1, 2).contiguous()
    start = initial_centroids(hashes, real, clusters)
    groups, counts, _ = hamming_kmeans(hashes, real, start, iterations=iterations, bits=bits)
    means = group_sums(q, groups, clusters) / counts.clamp(min=1)[..., None]
    return Clusters(groups, means.to(q.dtype).transpose(1, 2))


def clustered_attention(
    clusters: Clusters,
    k: Tensor,
    v: Tensor,
    *,
    key_mask: Tensor | None,
    bias: Tensor | None = None,
    scale: Tensor | float | None,
    dropout: float,
) -> Tensor:
    """Each query gets the attention output of its cluster's mean. `bias` is (N,1,1,S)."""
    means, scale = fold_scale(clusters.means, scale)
    y = softmax_attention(means, k, v, key_mask=key_mask, mask=bias, scale=scale, dropout=dropout)
    return spread(y.transpose(1, 2), clusters.groups)


def top_clustered_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    clusters: Clusters,
    *,
    topk: int,
    causal: bool,
    key_mask: Tensor | None,
    bias: Tensor | None = None,
    scale: Tensor | float | None,
    dropout: float,
) -> Tensor:
    """Each query takes its own softmax over the best keys of its cluster's mean.

    Unless causal, that softmax shares out only the mass that the mean gave those keys, and the
    other keys keep the mean's weights.
    """
    q, k, v = checked_qkv(q, k, v)
    groups, means = clusters
    means, _ = fold_scale(means, scale)
    q, scale = fold_scale(q, scale)
    top = top_keys(means, k, min(topk, k.shape[1]), key_mask=key_mask, mask=bias, scale=scale)
    exact: Tensor = gathered_attention(
        q,
        k,
        v,
        groups,
        top,
        causal=causal,
        key_mask=key_mask,
        mask=bias,
        scale=scale,
        dropout=dropout,
    )
    if causal:
        return exact
    with without_autocast(q):
        mass, rest = _split_at_top(means, k, v, top, key_mask, bias, scale, dropout)
        rest, mass = (spread(x.to(q.dtype), groups) for x in (rest, mass))
        return (rest.addcmul_ if unobserved(rest, exact) else rest.addcmul)(mass, exact)


def _split_at_top(
    means: Tensor,
    k: Tensor,
    v: Tensor,
    top: Tensor,
    key_mask: Tensor | None,
    bias: Tensor | None,
    scale: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """A mean's total weight on its top keys (N,H,C,1), and its output from the rest (N,H,C,D)."""
    wide = accumulation_dtype(k.dtype)
    batch, count, heads, width = means.shape
    key_heads = k.shape[2]

    def by_key_head(x: Tensor) -> Tensor:
        """(N,H,C,·) as (N,G,H/G·C,·), so that grouped keys need no repeating."""
        return x.reshape(batch, key_heads, heads // key_heads * count, x.shape[3])

    def by_query_head(x: Tensor) -> Tensor:
        return x.reshape(batch, heads, count, x.shape[3])

    k, v = (without_padding(x, key_mask).to(wide).transpose(1, 2) for x in (k, v))
    means, top = by_key_head(means.transpose(1, 2).to(wide)), by_key_head(top)
    scores = (means * (width**-0.5 if scale is None else scale)) @ k.mT
    if bias is not None:
        scores = scores + bias.to(wide)
    if key_mask is not None:
        # Finite, so that a sample without keys averages its zeroed values instead of giving NaN.
        scores = scores.masked_fill(~key_mask[:, None, None], torch.finfo(wide).min)
    weights = scores.softmax(3)

    # A slot is empty only if all real keys are listed, and then clearing key 0 too is harmless.
    slots = top.clamp(min=0)
    mass = weights.gather(3, slots).where(top >= 0, 0).sum(3, keepdim=True)
    # In place saves fresh pages, but a selective checkpoint may have kept the tensor.
    others = (weights.scatter_ if unobserved(weights) else weights.scatter)(3, slots, 0)
    if dropout:  # The usual dropout works in place, which selective checkpointing refuses.
        others = torch.native_dropout(others, dropout, True)[0]
    return by_query_head(mass), by_query_head(others @ v)
