"""Choosing keys and clusters for the approximate attentions. Nothing here has a gradient."""

import torch
from torch import Tensor

from .. import _operators
from ..backends import calls, portable
from . import checks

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
    scale: float | None = None,
) -> Tensor:
    """Int64 (N,H,L,count): the allowed keys of largest score, in any order; -1 for too few.

    A score is scale · q·k, plus the mask if that is a float one.
    """
    q, k, _ = checks.checked_qkv(q, k, k)
    if count < 0:
        raise ValueError(f"The number of top keys is {count}, but must not be negative.")
    mask, key_mask = checks.checked_mask(mask, q, k), checks.checked_key_mask(key_mask, k)
    q, k, scale = q.detach(), k.detach(), checks.checked_scale(scale, q)
    if mask is not None and mask.is_floating_point():  # The operator takes no bias.
        q, k = q.to(mask.dtype) * scale, k.to(mask.dtype)
        return portable.top_keys(calls.TopKeys(q, k, mask.detach(), key_mask, causal, count))[0]
    call = calls.TopKeys(-q if scale < 0 else q, k, mask, key_mask, bool(causal), count)
    return _operators.top_keys(call)[0]


def hash_bits(x: Tensor, planes: Tensor) -> Tensor:
    """Hashes x (..., E) to int64 (...): bit b is x·planes[b,:E] > planes[b,E]."""
    checks.check_tensor("x", x, checks.FLOATS, None)
    checks.check_tensor("planes", planes, checks.FLOATS, x)
    width = x.shape[-1]
    checks.check_shape("planes", planes, "(bits, E + 1)", (len(planes), width + 1))
    _check_bits(len(planes))
    rows = x if x.dim() == 4 else x.reshape(1, x.shape[:-1].numel(), 1, width)
    planes = planes.detach().to(checks.accumulation_dtype(x.dtype))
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
    checks.check_tensor("hashes", hashes, (torch.int64,), None)
    checks.check_tensor("centroids", centroids, (torch.int64,), hashes)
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
    real = checks.checked_key_mask(real, hashes.mT)
    groups, counts, centroids = _operators.kmeans(
        calls.KMeans(hashes, real, centroids, restarts, int(bits))
    )
    return groups, counts, centroids
