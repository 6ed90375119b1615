"""Reformer's attention (Kitaev et al. 2020): sort by a random hash, then attend nearby."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._masks.pattern import visible
from .._support.autocast import without_autocast
from .._support.torch_internals.tensors import unobserved
from .checks import accumulation_dtype, checked_qkv, checked_scale, fold_scale
from .padding import tamed, without_padding
from .softmax import gathered_attention
from .weights import repeat_heads

_SELF_PENALTY = -1e9  # Finite, so that a token with nobody else to attend to sees itself.


def hash_buckets(k: Tensor, bits: int) -> Tensor:
    """(N,H,L): argmax [Pk, −Pk] for k (N,L,H,E) and a fresh standard normal P (bits, E)."""
    wide = accumulation_dtype(k.dtype)
    planes = torch.randn(bits, k.shape[3], dtype=torch.float32, device=k.device)
    with without_autocast(k):
        projections = k.detach().to(wide) @ planes.to(wide).T
    # The largest magnitude and its sign, which saves concatenating.
    negative = projections < 0
    # In place saves fresh pages, but a selective checkpoint may have kept the tensor.
    sizes = projections.abs_() if unobserved(projections) else projections.abs()
    best = sizes.max(3, keepdim=True).indices
    return (best + bits * negative.gather(3, best))[..., 0].transpose(1, 2)


def _chunks(buckets: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each position's chunk (N,H,L), and each chunk's keys: its own and the previous chunk's."""
    length = buckets.shape[2]
    size = min(size, max(length, 1))
    order = buckets.contiguous().argsort(dim=2, stable=True)
    ranks = torch.arange(length, device=order.device).expand_as(order)
    groups = order.scatter(2, order, ranks // size)
    filler = -length % size if length else size
    return groups, pad(order, (size, filler), value=-1).unfold(2, 2 * size, size).contiguous()


def reformer_attention(
    q: Tensor,
    v: Tensor,
    *,
    chunk_size: int,
    bits: int,
    rounds: int,
    masked: bool,
    causal: bool,
    key_mask: Tensor | None,
    mask: Tensor | None,
    scale: Tensor | float | None,
    dropout: float,
) -> Tensor:
    """(N,L,H,D) for q (N,L,H,E) and v (N,L,G,D). The keys are the queries at unit length."""
    q, k, v = checked_qkv(q, q, repeat_heads(v, q.shape[2]))
    wide = accumulation_dtype(q.dtype)
    k = without_padding(k, key_mask)
    norm = torch.linalg.vector_norm(k, dim=3, keepdim=True, dtype=wide)
    k = (k / norm.where(norm > 0, 1)).to(q.dtype)
    # Padded keys are padded queries too, and their NaN must not reach a gradient.
    q, factor = fold_scale(tamed(q, key_mask), scale)
    factor = checked_scale(factor, q)
    # Far below the scores at any scale, yet within float32.
    penalty = max(_SELF_PENALTY * max(abs(factor), 1.0), -1e38)
    hashed = k
    if mask is not None:  # Like padding, a key that no query may see must not move the chunks.
        seen = visible(mask[None, None] if mask.dim() == 2 else mask).any(2)
        hashed = k.detach().where(seen.mT[..., None], 0)

    def one_round() -> Tensor:
        y: Tensor = gathered_attention(
            q,
            k,
            v,
            *_chunks(hash_buckets(hashed, bits), chunk_size),
            causal=causal,
            key_mask=key_mask,
            mask=mask,
            self_bias=penalty if masked else 0.0,
            scale=factor,
            dropout=dropout,
        )
        return y

    mean = one_round().to(wide) / rounds
    for _ in range(rounds - 1):
        mean = (mean.add_ if unobserved(mean) else mean.add)(one_round(), alpha=1 / rounds)
    return mean.to(q.dtype)
