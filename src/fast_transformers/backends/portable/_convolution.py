"""The short convolution, as a sum of shifted copies."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from ..._support.autocast import without_autocast
from ..calls import Convolution, accumulation_dtype
from ._autograd import differentiate


def convolution(call: Convolution) -> tuple[Tensor, ...]:
    x, real = call.x, call.key_mask
    (batch, length, channels), reach = x.shape, call.weight.shape[1] - 1
    past = x.new_zeros(batch, reach, channels) if call.state is None else call.state
    owners = None
    if call.cu_seqlens is not None:
        positions = torch.arange(-reach, length, device=x.device)
        owners = torch.bucketize(positions, call.cu_seqlens.contiguous(), right=True)[None, :, None]
    with without_autocast(x):
        if real is None:
            joined = torch.cat([past, x], 1)
            y = _convolved(call, joined, owners)
        else:
            places = _places_after_padding(pad(real, (reach, 0), value=True))
            joined = _moved(torch.cat([past, x.where(real[..., None], 0)], 1), places)
            y = _convolved(call, joined, None if owners is None else _moved(owners, places))
            y = y.gather(1, (places[:, reach:] - reach).clamp(min=0).expand_as(y))
            y = y.where(real[..., None], 0)
    state = joined[: batch if call.return_state else 0, length:]
    return y.contiguous(), state.clone(memory_format=torch.contiguous_format)


def _convolved(call: Convolution, joined: Tensor, owners: Tensor | None) -> Tensor:
    """The outputs for the rows of `joined` after the first K − 1. `owners` are their sequences."""
    wide, length = accumulation_dtype(joined.dtype), call.x.shape[1]
    *taps, newest = call.weight.to(wide).t().contiguous().unbind()
    joined, reach = joined.to(wide), len(taps)
    y = joined.narrow(1, reach, length) * newest  # A slice would give a traced step a free length.
    for j, tap in enumerate(taps):
        earlier = joined.narrow(1, j, length)
        if owners is not None:
            earlier = earlier.where(owners[:, j : j + length] == owners[:, reach:], 0)
        y = y.addcmul(earlier, tap)
    y = y if call.bias is None else y + call.bias
    return (silu(y) if call.silu else y).to(call.x.dtype)


def _places_after_padding(real: Tensor) -> Tensor:
    """(N,L,1): where each token goes if the padding moves to the front."""
    padding = (~real).long().cumsum(1)
    positions = torch.arange(real.shape[1], device=real.device)
    return torch.where(real, positions + padding[:, -1:] - padding, padding - 1)[..., None]


def _moved(x: Tensor, places: Tensor) -> Tensor:
    return x.scatter(1, places.expand_as(x), x)


def convolution_backward(
    call: Convolution,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    return differentiate(convolution, call, gradients, needed)
