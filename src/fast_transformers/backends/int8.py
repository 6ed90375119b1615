"""The two int8 formats, which are the same on every processor.

Packed weights are uint8 (outputs / 16, depth / 4 + 1, 16, 4), with the outputs padded to a multiple
of 16 and the depth to one of 64. Entry [b, i, o, j] is 128 + the rounded weight of output 16b + o
and mixed input 4i + j. The last [b, -1, o] holds the bits of that output's float32 scale.

Inputs and weights are both `mixed` first. That leaves their products as they are, but spreads an
outlier over up to 768 channels, so that one scale for a whole row loses little.

A row of an int8 cache is its rounded entries, and then the four bytes of its scale.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

#: Up to this depth, no sum of products leaves 32 bits.
DEEPEST = 1 << 17
SCALE_BYTES = 4
_OFFSET = 128
_ENTRIES_AT_ONCE = 1 << 18


def packed_shape(outputs: int, inputs: int) -> tuple[int, int, int, int]:
    return -(-outputs // 16), -(-inputs // 64) * 16 + 1, 16, 4


def upgraded(packed: Tensor, shape: tuple[int, int]) -> Tensor:
    """A weight (outputs, inputs) that any release packed, in today's format."""
    if packed.dtype is not torch.uint8 or packed.shape != packed_shape(*shape):
        raise ValueError(f"{tuple(packed.shape)} of {packed.dtype} is no int8 form of {shape}.")
    return packed


def mixed_together(depth: int) -> int:
    return min(depth & -depth, 256)


def _signs(x: Tensor) -> Tensor:
    """Without them, the mean of a row would end up in one channel."""
    numbers = torch.arange(x.shape[-1], device=x.device) % 256 + 1
    return (1 - 2 * (numbers**3 * 2654435761 // 2**31 % 2)).to(x.dtype)


def _spread(x: Tensor) -> Tensor:
    """Hadamard transforms of the runs, and then a reflection across the thirds, if there are any.

    Done twice, it multiplies by a run's size, and with thirds by 9 as well.
    """
    for level in range(mixed_together(x.shape[-1]).bit_length() - 1):
        a, b = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    if x.shape[-1] % 3:
        return x
    a, b, c = x.chunk(3, -1)
    return torch.cat([a - 2 * (b + c), b - 2 * (a + c), c - 2 * (a + b)], -1)


def mixed(x: Tensor, is_input: bool) -> Tensor:
    """Float32 (..., depth): fixed signs, then `_spread`. Inputs bear 1/size, and weights 1/9."""
    x = pad(x.float(), (0, -x.shape[-1] % 64))
    growth = mixed_together(x.shape[-1]) if is_input else 1 if x.shape[-1] % 3 else 9
    return _spread(x * (_signs(x) / growth))


def rounded(x: Tensor, in_pairs: bool = False) -> tuple[Tensor, Tensor]:
    """Whole floats within ±127, and scales (..., 1). A row that is not finite has a NaN scale.

    A product's input is rounded `in_pairs`: two neighbours have |a| + |b| ≤ 127. That costs half
    a bit, and lets a processor without dot products add four terms in 16 bits.
    """
    sizes = x.abs().unflatten(-1, (-1, 2)).sum(-1) if in_pairs else x.abs()
    peaks = sizes.amax(-1, keepdim=True)
    top = 126.875 if in_pairs else 127  # Two roundings may add 1.
    scales = (peaks.clamp(min=1e-30) / top).where(peaks.isfinite(), torch.nan)
    return (x * (1 / scales)).round().nan_to_num(0), scales


def pack(weight: Tensor) -> Tensor:
    """From (outputs, inputs), a few rows at a time."""
    packed = weight.new_empty(packed_shape(*weight.shape), dtype=torch.uint8)
    blocks = max(_ENTRIES_AT_ONCE // (16 * weight.shape[1]), 1)
    for target, rows in zip(packed.split(blocks), weight.detach().split(16 * blocks), strict=True):
        whole, scales = rounded(mixed(pad(rows, (0, 0, 0, -len(rows) % 16)), is_input=False))
        lines = torch.cat([(whole + _OFFSET).byte(), scales.view(torch.uint8)], 1)
        target.copy_(lines.view(len(target), 16, -1, 4).transpose(1, 2))
    return packed


def integers(packed: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """What `rounded` gave for these outputs."""
    lines = packed[outputs // 16, :, outputs % 16]
    return lines[:, :-1].flatten(1).float() - _OFFSET, lines[:, -1].contiguous().view(torch.float32)


def unpack(packed: Tensor, outputs: Tensor, inputs: int) -> Tensor:
    """Float32 (len(outputs), inputs): the weights that these outputs stand for."""
    whole, scales = integers(packed, outputs)
    factors = _signs(whole) * (scales / mixed_together(whole.shape[1]))
    return (_spread(whole) * factors)[:, :inputs]


def cache_rows(x: Tensor) -> Tensor:
    whole, scales = rounded(x.detach().float())
    return torch.cat([whole.to(torch.int8), scales.contiguous().view(torch.int8)], -1)


def cache_values(rows: Tensor, dtype: torch.dtype) -> Tensor:
    scales = (
        rows[..., -SCALE_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    )
    return (rows[..., :-SCALE_BYTES] * scales).to(dtype)
