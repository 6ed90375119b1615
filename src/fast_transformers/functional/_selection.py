"""Choosing keys and clusters for the approximate attentions. Nothing here has a gradient."""

import torch
from torch import Tensor

from .. import _operators
from ..backends import calls
from . import _checks

WORD_BITS = 64


def _check_bits(bits: int) -> None:
    if not 1 <= bits <= WORD_BITS:
        raise ValueError(f"bits is {bits}, but a hash holds 1 to {WORD_BITS} bits.")


def top_keys(
    q: Tensor,
    k: Tensor,
    count: int,
    *,
    causal: bool = False,
    key_mask: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Int64 (N,H,L,count): the allowed keys of largest q·k, in any order; -1 for too few."""
    q, k, _ = _checks.checked_qkv(q, k, k)
    if count < 0:
        raise ValueError(f"The number of top keys is {count}, but must not be negative.")
    if mask is not None:
        _checks.check_tensor("mask", mask, _checks.BOOL, q)
    mask, key_mask = _checks.checked_mask(mask, q, k), _checks.checked_key_mask(key_mask, k)
    call = calls.TopKeys(q.detach(), k.detach(), mask, key_mask, bool(causal), count)
    return _operators.top_keys(call)[0]


def hash_bits(x: Tensor, planes: Tensor) -> Tensor:
    """Hashes x (..., E) to int64 (...): bit b is x·planes[b,:E] > planes[b,E]."""
    _checks.check_tensor("x", x, _checks.FLOATS, None)
    _checks.check_tensor("planes", planes, _checks.FLOATS, x)
    width = x.shape[-1]
    _checks.check_shape("planes", planes, "(bits, E + 1)", (len(planes), width + 1))
    _check_bits(len(planes))
    rows = x if x.dim() == 4 else x.reshape(1, x.shape[:-1].numel(), 1, width)
    planes = planes.detach().to(_checks.accumulation_dtype(x.dtype))
    return _operators.hash_bits(calls.HashBits(rows.detach(), planes))[0].view(x.shape[:-1])


def hamming_kmeans(
    hashes: Tensor, real: Tensor | None, centroids: Tensor, *, iterations: int, bits: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Clusters the hashes (N,H,L) at the `real` (N,L) positions, starting from centroids (N,H,C).

    There are `iterations` assignments (least Hamming distance, lowest index on a tie) with an
    update between each two (strict majority per bit; an empty cluster gets random bits).
    Returns the groups (N,H,L), -1 for padding; their sizes (N,H,C); and the last centroids.
    """
    _check_bits(bits)
    _checks.check_tensor("hashes", hashes, (torch.int64,), None)
    _checks.check_tensor("centroids", centroids, (torch.int64,), hashes)
    if hashes.dim() != 3 or centroids.dim() != 3 or centroids.shape[:2] != hashes.shape[:2]:
        raise ValueError(
            f"hashes is {tuple(hashes.shape)} and centroids is {tuple(centroids.shape)}, "
            "but they must be (N, H, L) and (N, H, C)."
        )
    clusters = centroids.shape[2]
    if iterations < 1 or clusters < 1:
        raise ValueError(f"iterations is {iterations} and clusters {clusters}; both must be ≥ 1.")
    # One draw for all samples, so that a sample's clusters do not depend on its batch.
    coins = torch.randint(2, (iterations - 1, clusters, bits), device=hashes.device)
    restarts = (coins << torch.arange(bits, device=hashes.device)).sum(2)
    real = _checks.checked_key_mask(real, hashes.mT)
    groups, counts, centroids = _operators.kmeans(
        calls.KMeans(hashes, real, centroids, restarts, int(bits))
    )
    return groups, counts, centroids
