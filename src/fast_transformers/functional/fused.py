"""Softmax calls that torch's fused attention can take, and what makes its results ours.

Its kernels read padding, differ on rows without a key, and give way to a form that stores all L×S
weights when they dislike a shape. So they get clean rows, in the shapes that they like.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from .. import backends
from .._support import boundaries, devices
from .._support.autocast import without_autocast
from .._support.torch_internals.tensors import recorded
from .._support.torch_internals.tracing import is_exporting, needs_plain_torch
from ..backends import calls
from ..backends.tiles import FEWEST_ROWS, tilings, untiled
from .padding import without_padding

_SERVES = {"key_mask", "mask", "window", "cu_seqlens", "dropout"}
_ALIGNMENT = 8  # Of a head's width.
_WIDEST_FLASH = 256
_LARGEST_BATCH = 65535  # The limit of a CUDA grid's second and third axes.
_LARGEST_QUERY = (
    2.0**24
)  # Beyond it, rounding overflows the weights that the backward pass remakes.
_SWALLOWING_BIAS = 2.0**28  # In float32 nothing is left of a score that is added to it.


def _may_leave(call: calls.Softmax) -> bool:
    # It masks before it scales, so it needs a scale that is still positive in any dtype.
    return not backends.requested() and 2.0**-20 <= call.scale <= 2.0**20 and call.dropout < 1


def is_plain(call: calls.Softmax) -> bool:
    """Whether torch's takes the call as it stands, with no mask, and no back end was asked for."""
    return _may_leave(call) and call.needs() <= {"dropout"} and call.last in (None, 0)


def _needs_matrix(call: calls.Softmax) -> bool:
    """Whether the restrictions can only be told to torch as a mask over queries and keys."""
    shifted = call.last is not None and call.last != 0 and call.last < call.k.shape[1] - 1
    return call.first is not None or shifted or (call.last == 0 and call.mask is not None)


def _stays_linear(call: calls.Softmax) -> bool:
    """Whether nothing L×S is made that is both large and larger than what the caller holds."""
    batch, length, heads, _ = call.q.shape
    mask, keys = call.mask, call.k.shape[1]
    if mask is not None and recorded(mask):  # Its gradient is first made in full.
        return batch * heads * length * keys <= max(devices.BULK_ELEMENTS, mask.numel())
    if not _needs_matrix(call) or (mask is not None and mask.shape[2:] == (length, keys)):
        return True
    if call.first is not None and call.last is not None:
        keys = min(keys, 2 * (call.last - call.first + 1))  # About what a tile holds.
    return batch * (1 if mask is None else mask.shape[1]) * length * keys <= devices.BULK_ELEMENTS


def serves(call: calls.Softmax) -> bool:
    """Whether a call on a device other than the CPU is best left to `attend`."""
    q, _, v = call[:3]
    if needs_plain_torch() or not q.numel() * v.numel():
        return False
    if not devices.is_gpu(q) or is_exporting():  # No guard may narrow the sizes.
        return is_plain(call)
    if not _may_leave(call) or not call.needs() <= _SERVES or q.dtype == torch.float64:
        return False
    if call.cu_seqlens is not None and not boundaries.is_known(call.cu_seqlens):
        return False
    samples = q.shape[0] if call.cu_seqlens is None else call.cu_seqlens.shape[0]
    tiles = 1 if call.first is None else q.shape[1] // FEWEST_ROWS + 1
    return samples * tiles <= _LARGEST_BATCH and _stays_linear(call)


def _suits_flash(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> bool:
    """Whether the flash kernel serves. The memory-efficient one takes no grouped heads."""
    return (
        mask is None
        and q.element_size() == 2
        and q.shape[3] == v.shape[3] <= _WIDEST_FLASH
        and (not causal or q.shape[1] == k.shape[1])
        and (not q.is_cuda or torch.cuda.get_device_capability(q.device) >= (8, 0))
    )


def _aligned(x: Tensor) -> Tensor:
    if extra := -x.shape[3] % _ALIGNMENT:
        x = pad(x, (0, extra))
    *outer, inner = x.stride()
    return x if inner == 1 and all(step % _ALIGNMENT == 0 for step in outer) else x.contiguous()


def _tamed(q: Tensor) -> tuple[Tensor, Tensor]:
    """q with zeros for the rows that could spoil a gradient; and NaN there, to add to the output.

    They may be padding, which shows only in the backward pass, when it is too late.
    """
    wide = calls.accumulation_dtype(q.dtype)
    tame = torch.linalg.vector_norm(q.detach(), dim=3, keepdim=True, dtype=wide) < _LARGEST_QUERY
    return torch.where(tame, q, 0), torch.where(tame, 0, torch.nan).to(q.dtype)


def _sdpa(call: calls.Softmax, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    q, k, v = call[:3]
    q, marks = _tamed(q) if recorded(q, k, v, mask) else (q, None)
    if devices.is_gpu(q):
        q, k, v = _aligned(q), _aligned(k), _aligned(v)
        if q.shape[2] != k.shape[2] and not _suits_flash(q, k, v, mask, causal):
            k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    output = scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        mask,
        dropout_p=call.dropout,
        is_causal=causal,
        scale=call.scale,
        enable_gqa=bool(q.shape[2] != k.shape[2]),
    ).transpose(1, 2)
    if v.shape[3] != call.v.shape[3]:
        output = output[..., : call.v.shape[3]]
    # The sum is also a copy: torch's backward pass reads its output, which callers may change.
    return output if marks is None else output + marks


def _causal_with_padding(call: calls.Softmax, real: Tensor) -> Tensor:
    """torch takes no mask beside is_causal, so further channels sink the scores of padded keys."""
    length, keys = call.q.shape[1], call.k.shape[1]
    last_keys = torch.arange(length, device=real.device).clamp(max=keys - 1)
    has_key = (real.cumsum(1) > 0)[:, last_keys]
    # Powers of two, whose product no kernel rounds, however it applies the scale.
    high, low = (2.0**15, -(2.0**15)) if call.q.dtype == torch.float16 else (1.0, -(2.0**100))

    def extended(x: Tensor, kept: Tensor, flags: Tensor, value: float) -> Tensor:
        more = (flags.to(x.dtype) * value)[:, :, None, None].expand(*x.shape[:3], _ALIGNMENT)
        return torch.cat([without_padding(x, kept), more], 3)

    # A query without keys is all zeros, and so gets the mean of some zeroed values.
    q, k = extended(call.q, has_key, has_key, high), extended(call.k, real, ~real, low)
    v = pad(without_padding(call.v, real), (0, _ALIGNMENT))  # Flash wants one width.
    return _sdpa(call._replace(q=q, k=k, v=v), causal=True)[..., :-_ALIGNMENT]


def _allowed(call: calls.Softmax) -> Tensor:
    """Bool, with all S keys along the last of its four axes."""
    keys = torch.arange(call.k.shape[1], device=call.q.device)
    allowed = torch.ones_like(keys, dtype=torch.bool)[None, None, None]
    if _needs_matrix(call):
        queries = torch.arange(call.q.shape[1], device=keys.device)[:, None]
        allowed = allowed if call.first is None else allowed & (keys >= queries + call.first)
        allowed = allowed if call.last is None else allowed & (keys <= queries + call.last)
    if call.key_mask is not None:
        allowed = allowed & call.key_mask[:, None, None]
    if call.mask is not None:
        is_bool = call.mask.dtype == torch.bool
        allowed = allowed & (call.mask if is_bool else call.mask != -torch.inf)
    return allowed


def _masked(call: calls.Softmax) -> Tensor:
    q, k, v, bias = call[:4]
    allowed = _allowed(call)
    has_key, seen = allowed.any(3, keepdim=True), allowed.any(2)
    if seen.shape[1] != 1:
        seen = seen.unflatten(1, (k.shape[2], -1)).any(2)
    k, v = (torch.where(seen.mT[..., None], x, 0) for x in (k, v))
    scored = has_key
    if bias is None or bias.dtype == torch.bool:
        mask = allowed | ~has_key  # No row is empty; the output of such a one is cleared below.
    else:
        # The kernels want the bias in the dtype of q, and half precision would round it.
        q, k, v = (x.to(bias.dtype) for x in (q, k, v))
        mask = bias.where(allowed, -torch.inf).where(has_key, 0)
        # Their backward pass keeps peak + log(total) in one number, so the peak must be small.
        peak = mask.detach().amax(3, keepdim=True)
        mask, scored = mask - peak, has_key & (peak.abs() < _SWALLOWING_BIAS)
    q = torch.where(scored.transpose(1, 2), q, 0)
    output = _sdpa(call._replace(q=q, k=k, v=v), mask.contiguous())
    return torch.where(has_key.transpose(1, 2), output, 0).to(call.q.dtype)


def _attend(call: calls.Softmax) -> Tensor:
    if found := tilings(call):
        return untiled([_attend(tiles.of(call)) for tiles in found], found, call)
    causal = bool(call.last == 0)
    if call.mask is not None or _needs_matrix(call) or (call.key_mask is not None and not causal):
        return _masked(call)
    if call.key_mask is not None:
        return _causal_with_padding(call, call.key_mask)
    return _sdpa(call, causal=causal)


def attend(call: calls.Softmax) -> Tensor:
    """The output (N,L,H,D) of a call that is plain, or that this `serves`."""
    with without_autocast(call.q):
        return _attend(call).contiguous()
