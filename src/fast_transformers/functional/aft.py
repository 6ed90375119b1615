"""Attention Free Transformer (Zhai et al. 2021): a softmax over positions in every channel.

y_i = σ(q_i) Σ_j softmax_j(z_ij) v_j, for q (N,L,H,D) and k, v (N,S,G,D). Sums are float32 at least.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._support import devices
from .._support.autocast import without_autocast
from .._support.torch_internals.tracing import is_exporting, is_transformed
from .checks import accumulation_dtype, checked_qkv
from .padding import without_padding
from .weights import repeat_heads

_BLOCK_ELEMENTS = 2**21  # Of z_ij on a CPU, where it has to be written out.

_Average = Callable[[Tensor, Tensor], Tensor]


def aft_simple(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    key_mask: Tensor | None,
    bias: Tensor | None = None,
    legacy: bool,
) -> Tensor:
    """z_ij = k_j + bias_j, for a bias (N,S).

    `legacy` divides each causal term by its own prefix sum, not by the query's.
    """

    def average(k: Tensor, v: Tensor) -> Tensor:
        k = k if bias is None else k + bias[:, :, None, None].to(k.dtype)
        if causal:
            return _prefix_average(k, v, length=q.shape[1], key_mask=key_mask, legacy=legacy)
        return _softmax_average(_block(k, key_mask), v, dim=1)

    return _gated(q, k, v, key_mask, average)


def aft_full(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    factors: tuple[Tensor, Tensor],
    *,
    causal: bool,
    key_mask: Tensor | None,
    mask: Tensor | None,
    legacy: bool,
) -> Tensor:
    """z_ij = k_j + w_ij, or k_j · w_ij if `legacy`. `factors` (L,P) and (S,P) multiply to w.

    A float mask is added to z.
    """

    def average(k: Tensor, v: Tensor) -> Tensor:
        k, v = repeat_heads(k, q.shape[2]), repeat_heads(v, q.shape[2])
        w = (factors[0].to(k.dtype) @ factors[1].to(k.dtype).T)[None, None]
        allowed = torch.ones_like(w, dtype=torch.bool)
        allowed = allowed.tril() if causal else allowed
        bias = w.new_zeros(())
        if mask is not None and mask.is_floating_point():
            allowed = allowed & (mask != -torch.inf)
            bias = mask.to(w.dtype).where(allowed, 0)
        elif mask is not None:
            allowed = allowed & mask

        def blocked() -> Tensor:
            return _blocked_average(k, v, w, bias, _and_keys(allowed, key_mask), legacy)

        if legacy or is_exporting():
            return blocked()
        biased = w + bias if bias.dim() else w
        if devices.is_gpu(k):
            # To ask whether a sum underflowed would stall it. In float64 that takes a key
            # 236 above all that a query sees, rather than 29.
            y, lost = _factored_average(k.double(), v.double(), biased.double(), allowed, key_mask)
            return y.masked_fill(lost, torch.nan).to(k.dtype)
        y, lost = _factored_average(k, v, biased, allowed, key_mask)
        # Entry by entry, so that no sample's arithmetic depends on another.
        return blocked().where(lost, y) if _any(lost) else y

    return _gated(q, k, v, key_mask, average)


def _gated(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, average: _Average) -> Tensor:
    """σ(q) times average(k, v), which gets wide tensors with zeros for padding."""
    q, k, v = checked_qkv(q, k, v)
    if q.shape[3] != v.shape[3]:
        raise ValueError(
            f"AFT gates each channel of the values by that of the queries, but queries are "
            f"{q.shape[3]} wide and values {v.shape[3]}. Set query_dimensions = value_dimensions."
        )
    k, v = (without_padding(x, key_mask).to(accumulation_dtype(x.dtype)) for x in (k, v))
    with without_autocast(q):
        # With nothing to average, an empty sum gives zeros that autograd still knows about.
        y = average(k, v) if q.numel() * k.shape[1] else (k * v).sum(1, keepdim=True)
        return (q.sigmoid() * repeat_heads(y, q.shape[2])).to(q.dtype).contiguous()


def _block(k: Tensor, key_mask: Tensor | None) -> Tensor:
    return k if key_mask is None else k.where(key_mask[:, :, None, None], -torch.inf)


def _and_keys(allowed: Tensor, key_mask: Tensor | None) -> Tensor:
    return allowed if key_mask is None else allowed & key_mask[:, None, None]


def _finite(peak: Tensor) -> Tensor:
    """A maximum that can be subtracted even if it ran over no key."""
    return peak.clamp(min=torch.finfo(peak.dtype).min)


def _shifted_exp(z: Tensor, dim: int) -> Tensor:
    return (z - _finite(z.detach().amax(dim, keepdim=True))).exp()


def _divide(numerator: Tensor, total: Tensor) -> Tensor:
    return numerator / total.where(total > 0, 1)


def _softmax_average(z: Tensor, v: Tensor, dim: int) -> Tensor:
    weights = _shifted_exp(z, dim)
    return _divide((weights * v).sum(dim, keepdim=True), weights.sum(dim, keepdim=True))


def _prefix_average(
    k: Tensor, v: Tensor, *, length: int, key_mask: Tensor | None, legacy: bool
) -> Tensor:
    """Each prefix is scaled by its own maximum, so that a later key cannot make it underflow."""
    k = _block(k, key_mask)
    peak = _finite(k.detach().cummax(1).values)
    rescale = (torch.cat([peak[:, :1], peak[:, :-1]], 1) - peak).exp()
    weights = (k - peak).exp()
    total = _recurrence(rescale, weights)
    if legacy:
        y = _divide(weights * v, total).cumsum(1)
    else:
        y = _divide(_recurrence(rescale, weights * v), total)
    if length == k.shape[1]:
        return y
    return y[:, torch.arange(length, device=k.device).clamp(max=k.shape[1] - 1)]


def _recurrence(a: Tensor, b: Tensor) -> Tensor:
    """x_i = a_i x_{i−1} + b_i along axis 1. Merging pairs halves it: O(L) work, log L steps."""
    length = b.shape[1]
    if length < 2:
        return b
    first, second = slice(0, length - 1, 2), slice(1, None, 2)
    odd = _recurrence(a[:, first] * a[:, second], b[:, second].addcmul(a[:, second], b[:, first]))
    later = b[:, 2::2].addcmul(a[:, 2::2], odd[:, : (length - 1) // 2])
    even = torch.cat([b[:, :1], later], 1)
    pairs = torch.stack([even[:, : length // 2], odd], 2).flatten(1, 2)
    return torch.cat([pairs, even[:, -1:]], 1) if length % 2 else pairs


def _any(flags: Tensor) -> bool:
    """Under vmap, the answer for all of its samples together."""
    return bool((torch.func.debug_unwrap(flags) if is_transformed() else flags).any())


def _factored_average(
    k: Tensor, v: Tensor, w: Tensor, allowed: Tensor, key_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """exp(k_j + w_ij) = exp(k_j) exp(w_ij) makes both sums matrix products.

    A sum underflows if a query's keys all lie far below one that it may not see. The second result
    says where.
    """
    positions = _shifted_exp(w.where(allowed, -torch.inf), dim=3)
    keys = _shifted_exp(_block(k, key_mask), dim=1)
    total = torch.einsum("nhls,nshd->nlhd", positions, keys)
    faint = total < torch.finfo(total.dtype).tiny ** (1 / 3)  # Its derivatives must fit too.
    y = torch.einsum("nhls,nshd->nlhd", positions, keys * v) / total.masked_fill(faint, 1)
    if not devices.is_gpu(k) and not _any(faint):  # Spares a CPU the pass over (N, L, S).
        return y, faint
    return y, faint & _and_keys(allowed, key_mask).any(3).mT[..., None]


def _blocked_average(
    k: Tensor, v: Tensor, w: Tensor, bias: Tensor, allowed: Tensor, legacy: bool
) -> Tensor:
    """Writes out z for a few queries at a time, and again in the backward pass."""

    def average(k: Tensor, v: Tensor, w: Tensor, bias: Tensor, allowed: Tensor) -> Tensor:
        z = bias.addcmul(k, w) if legacy else k + (w + bias)
        return _softmax_average(z.where(allowed, -torch.inf), v, dim=2)[:, :, 0]

    rows = max(1, devices.budget(k, _BLOCK_ELEMENTS) // k.numel())
    # All five broadcast to (N, rows, S, H, D).
    matrices = w, bias if bias.dim() else bias.expand_as(w), allowed
    pieces = [x.permute(0, 2, 3, 1)[..., None].split(rows, 1) for x in matrices]
    recompute = len(pieces[0]) > 1 and not is_exporting() and not is_transformed()
    run = partial(checkpoint, average, use_reentrant=False) if recompute else average
    blocks = zip(*pieces, strict=True)
    return torch.cat([run(k[:, None], v[:, None], *block) for block in blocks], 1)
