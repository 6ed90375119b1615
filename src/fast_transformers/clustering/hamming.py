"""K-means on bit strings."""

import torch
from torch import Tensor

from ..functional.clustered import initial_centroids
from ..functional.layout import Layout, check_range
from ..functional.selection import hamming_kmeans


def cluster(
    hashes: Tensor,
    lengths: Tensor,
    groups: Tensor | None = None,
    counts: Tensor | None = None,
    centroids: Tensor | None = None,
    distances: Tensor | None = None,
    bitcounts: Tensor | None = None,
    clusters: int = 30,
    iterations: int = 10,
    bits: int = 32,
) -> tuple[Tensor, Tensor]:
    """Group hashes by Hamming distance, for each sample and head. Follows `torch.manual_seed`.

    Args:
        hashes: Int64 (N,H,L).
        lengths: (N,), the number of real positions. The rest get group C + 1.
        groups: An output buffer (N,H,L).
        counts: An output buffer (N,H,C).
        centroids: Int64 (N,H,C) to start from, updated in place. By default, the hashes at random
            real positions.
        distances: Not used.
        bitcounts: Not used.
        clusters: C, unless centroids are given.
        iterations: The number of assignments; the centroids move between each two.
        bits: How many bits of a hash count, 64 at most.

    Returns:
        Int32 groups (N,H,L) and counts (N,H,C).
    """
    sizes = Layout().integers("NHL", hashes=hashes, groups=groups).integers("N", lengths=lengths)
    if centroids is None:
        sizes["C"] = clusters
    sizes.integers("NHC", centroids=centroids, counts=counts)
    check_range("lengths", lengths, sizes["L"])
    for name, value in (("clusters", sizes["C"]), ("iterations", iterations)):
        if value < 1:
            raise ValueError(f"{name} must be at least 1, got {value}.")
    if not 1 <= bits <= 64:
        raise ValueError(f"bits must lie in 1..64, got {bits}.")
    if centroids is not None and centroids.dtype != torch.int64:
        raise ValueError(f"centroids must be int64, got {centroids.dtype}.")

    hashes = hashes.long()
    real = torch.arange(sizes["L"], device=hashes.device) < lengths[:, None]
    start = initial_centroids(hashes, real, clusters) if centroids is None else centroids
    found, members, moved = hamming_kmeans(hashes, real, start, iterations=iterations, bits=bits)
    if centroids is not None:
        centroids.copy_(moved)
    return _fill(groups, found.where(found >= 0, sizes["C"] + 1)), _fill(counts, members)


def _fill(buffer: Tensor | None, result: Tensor) -> Tensor:
    return result.int() if buffer is None else buffer.copy_(result)
