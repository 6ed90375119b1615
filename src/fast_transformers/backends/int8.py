"""The two int8 formats, which are the same on every processor.

A weight W is shares · centreᵀ + rest · diag(spreads), as `int8_columns` finds them. The rest is
rounded, after it is `mixed` as the inputs are. That leaves their products as they were, but spreads
an outlier over up to 768 channels, so that one scale for a whole row loses little.

Packed weights are uint8 (outputs / 16 + 1, depth / 4 + 2, 16, 4), with the outputs padded to a
multiple of 16 and the depth to one of 64. Four axes fit no float layer. Floats are float32.

    [b, i, o, j]    128 + the rounded weight of output 16b + o and mixed input 4i + j
    [b, -2, o]      that output's scale
    [b, -1, o]      its share
    [-1]            `depth` factors, which are sign · spread / `mixed_together`; the centre; a byte
                    for `fewest_steps`; zeros; the true outputs and inputs, in int64; and last, in
                    any version from 2 on, "ft-int8" and a byte for the version

Version 1 has neither shares nor that last block.

A row of an int8 cache is its rounded entries, in int8 or int16, and then the bytes of its scale.
"""

import struct
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._support.values import can_read
from .int8_columns import balance

VERSION = 2
#: Up to this depth, no sum of products leaves 32 bits.
DEEPEST = 1 << 17
#: So many outputs share a scale in a row of their gradient.
GRADIENT_GROUP = 256
#: The `fewest_steps` of an input, and of a gradient. An ordinary input has about 20.
INPUT_STEPS, GRADIENT_STEPS = 14, 2
#: For each dtype of a cache, the entries of a row that hold its scale.
SCALE_ENTRIES = {torch.int8: 4, torch.int16: 2}
_MARK = b"ft-int8"
_OFFSET = 128
_ENTRIES_AT_ONCE = 1 << 18


def packed_shape(outputs: int, inputs: int) -> tuple[int, int, int, int]:
    return -(-outputs // 16) + 1, -(-inputs // 64) * 16 + 2, 16, 4


def stored_sizes(packed: Tensor) -> tuple[int, int] | None:
    """The (outputs, inputs) that its padding hides. None for version 1, and for other tensors."""
    is_readable = packed.dtype is torch.uint8 and not packed.is_meta
    end = bytes(packed.reshape(-1)[-24:].tolist()) if is_readable else b""
    if end[16:-1] != _MARK or end[-1] < VERSION:
        return None
    if end[-1] > VERSION:
        raise ValueError(
            f"This int8 weight has format {end[-1]}, but this release reads up to {VERSION}. "
            "Upgrade fast-transformers-next."
        )
    return struct.unpack("<2q", end[:16])


def upgraded(packed: Tensor, shape: tuple[int, int]) -> Tensor:
    """A weight (outputs, inputs) that any release packed, in today's format. Its products stay."""
    blocks, lines, *line = packed_shape(*shape)
    is_bytes = packed.dtype is torch.uint8
    if is_bytes and packed.shape == (blocks - 1, lines - 1, *line):
        new = pad(packed, (0, 0, 0, 0, 0, 1, 0, 1)).contiguous()
        ones = torch.ones(shape[1], dtype=torch.float32, device=packed.device)
        _write_columns(new, shape, ones, 0 * ones, steps=0)
        return new
    fits = is_bytes and packed.shape == (blocks, lines, *line)
    found = stored_sizes(packed)
    if found not in (None, tuple(shape)):
        raise ValueError(f"This int8 weight is {found}, but must be {tuple(shape)}.")
    # Zeros are a layer that waits for its weights.
    if fits and (found or packed.is_meta or not packed.any()):
        return packed
    raise ValueError(
        f"A tensor {tuple(packed.shape)} of {packed.dtype} is not the int8 form that "
        f"fast_transformers gives a weight of {tuple(shape)}."
    )


def mixed_together(depth: int) -> int:
    return min(depth & -depth, 256)


def _signs(x: Tensor) -> Tensor:
    """Without them, the mean of a row would end up in one channel."""
    numbers = torch.arange(x.shape[-1], device=x.device) % 256 + 1
    return (1 - 2 * (numbers**3 * 2654435761 // 2**31 % 2)).to(x.dtype)


def padded(x: Tensor) -> Tensor:
    """Float32, with zeros up to a multiple of 64 channels."""
    return pad(x.float(), (0, -x.shape[-1] % 64))


def ordered_dot(x: Tensor, y: Tensor) -> Tensor:
    """(..., 1), for a multiple of 64 channels. Every back end adds the terms in this order."""
    sums: Tensor = reduce(torch.add, (x * y).split(64, -1))
    while sums.shape[-1] > 1:
        sums = torch.add(*sums.chunk(2, -1))
    return sums


def _spread(x: Tensor) -> Tensor:
    """Hadamard transforms of the runs, and then a reflection across the thirds, if there are any.

    Done twice, it multiplies by a run's size, and with thirds by 9 as well.
    """
    x = x.movedim(-1, 0).contiguous()  # Or the first levels would work on runs of one and two.
    for level in range(mixed_together(x.shape[0]).bit_length() - 1):
        a, b = x.unflatten(0, (-1, 2, 1 << level)).unbind(1)
        x = torch.stack([a + b, a - b], 1).flatten(0, 2)
    if x.shape[0] % 3 == 0:
        a, b, c = x.chunk(3)
        x = torch.cat([a - 2 * (b + c), b - 2 * (a + c), c - 2 * (a + b)])
    return x.movedim(0, -1).contiguous()


def _columns(packed: Tensor) -> tuple[Tensor, Tensor]:
    """The factors and the centre, each (depth,)."""
    depth = 4 * (packed.shape[1] - 2)
    floats = packed[-1].flatten()[: 8 * depth].clone().view(torch.float32)
    return floats[:depth], floats[depth:]


def _write_columns(
    packed: Tensor, sizes: tuple[int, ...], spreads: Tensor, centre: Tensor, steps: int
) -> None:
    spreads, last = padded(spreads), packed[-1].view(-1)
    factors = spreads * _signs(spreads) / mixed_together(len(spreads))
    last.zero_()
    last[: 8 * len(factors)] = torch.cat([factors, padded(centre)]).view(torch.uint8)
    last[8 * len(factors)] = steps
    last[-24:] = last.new_tensor([*struct.pack("<2q", *sizes), *_MARK, VERSION])


def fewest_steps(packed: Tensor) -> Tensor:
    """For `split_rows`, of an input."""
    return packed[-1, (packed.shape[1] - 2) // 2, 0, 0].int()


def mixed(x: Tensor, packed: Tensor) -> tuple[Tensor, Tensor]:
    """Inputs as the rounded weights meet them, (..., depth); and times the centre, (..., 1)."""
    x, (factors, centre) = padded(x), _columns(packed)
    return _spread(x * factors), ordered_dot(x, centre)


def unmixed(rows: Tensor, scales: Tensor | float, shares: Tensor, packed: Tensor) -> Tensor:
    """The transpose of `mixed`, of rows · scales and shares."""
    factors, centre = _columns(packed)
    return _spread(rows) * (factors * scales) + centre * shares


def rounded(x: Tensor, in_pairs: bool = False, top: float = 127) -> tuple[Tensor, Tensor]:
    """Whole floats within ±top, and scales (..., 1). A row that is not finite has a NaN scale.

    A product's input is rounded `in_pairs`: two neighbours have |a| + |b| ≤ 127. That costs half
    a bit, and lets a processor without dot products add four terms in 16 bits.
    """
    sizes = x.abs().unflatten(-1, (-1, 2)).sum(-1) if in_pairs else x.abs()
    peaks = sizes.amax(-1, keepdim=True)
    top = top - 0.125 if in_pairs else top  # Two roundings may add 1.
    scales = (peaks.clamp(min=1e-30) / top).where(peaks.isfinite(), torch.nan)
    return (x * (1 / scales)).round().nan_to_num(0), scales


def split_rows(x: Tensor, fewest_steps: Tensor | int) -> tuple[Tensor, Tensor, Tensor]:
    """Rows for a product, `rounded` in pairs; their scales; and which of x the further ones add to.

    A few large entries leave the others of a row few steps, as in the first token of many language
    models. If they have fewer than `fewest_steps` on average, what remains is one more row.
    """
    whole, scales = rounded(x, in_pairs=True)
    sizes = whole.abs().sum(1, keepdim=True)
    is_coarse = (sizes > 0) & (sizes < fewest_steps * x.shape[1])
    everybody = torch.arange(x.shape[0], device=x.device)
    owners = everybody[is_coarse[:, 0]] if x.is_cpu and can_read(x) else everybody
    rests = (x[owners] - whole[owners] * scales[owners]).where(is_coarse[owners], 0)
    more, more_scales = rounded(rests, in_pairs=True)
    return torch.cat([whole, more]), torch.cat([scales, more_scales]), owners


def pack(weight: Tensor) -> Tensor:
    """From (outputs, inputs), a few rows at a time."""
    packed = weight.new_empty(packed_shape(*weight.shape), dtype=torch.uint8)
    if weight.is_meta:
        return packed
    weight = weight.detach()
    shares, centre, spreads = balance(weight)
    # Smaller factors would be subnormal, which the kernels take for zero.
    spreads = spreads.clamp(min=1e-35).where(spreads > 0, 0)
    _write_columns(packed, weight.shape, spreads, centre, INPUT_STEPS)
    inverses = padded((1 / spreads).where(spreads > 0, 0))
    inverses *= _signs(inverses) / (1 if len(inverses) % 3 else 9)  # See `_spread`.
    blocks = max(_ENTRIES_AT_ONCE // (16 * weight.shape[1]), 1)
    pieces = (
        packed[:-1].split(blocks),
        weight.split(16 * blocks),
        shares[:, None].split(16 * blocks),
    )
    for target, rows, share in zip(*pieces, strict=True):
        rows, share = (pad(x, (0, 0, 0, -len(x) % 16)) for x in (rows, share))
        whole, scales = rounded(_spread(padded(rows - share * centre) * inverses))
        floats = torch.cat([scales, share], 1).view(torch.uint8)
        lines = torch.cat([(whole + _OFFSET).byte(), floats], 1)
        target.copy_(lines.view(len(target), 16, -1, 4).transpose(1, 2))
    return packed


def rescale(packed: Tensor, factor: float) -> None:
    """Multiplies the weight by a positive number, in place. Nothing is rounded again."""
    packed[:-1, -2:].view(torch.float32).mul_(factor)


def integers(packed: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What `rounded` gave for these outputs, and their shares (len(outputs), 1)."""
    lines = packed[outputs // 16, :, outputs % 16]
    floats = lines[:, -2:].flatten(1).contiguous().view(torch.float32)
    return lines[:, :-2].flatten(1).float() - _OFFSET, floats[:, :1], floats[:, 1:]


def unpack(packed: Tensor, outputs: Tensor, inputs: int) -> Tensor:
    """Float32 (len(outputs), inputs): the weights that these outputs stand for."""
    return unmixed(*integers(packed, outputs), packed)[:, :inputs]


def channels(x: Tensor) -> int:
    """The width of floats, or of the floats that the rows of a cache stand for."""
    return x.shape[-1] - SCALE_ENTRIES.get(x.dtype, 0)


def cache_rows(x: Tensor, dtype: torch.dtype = torch.int8) -> Tensor:
    whole, scales = rounded(x.detach().float(), top=torch.iinfo(dtype).max)
    return torch.cat([whole.to(dtype), scales.contiguous().view(dtype)], -1)


def cache_parts(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The whole numbers of a cache, and their scales (..., 1)."""
    width = channels(rows)
    scales = rows[..., width:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    return rows[..., :width], scales


def cache_values(rows: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.mul(*cache_parts(rows)).to(dtype)
