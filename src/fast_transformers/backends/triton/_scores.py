# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""A tile of softmax scores, laid out either as queries × keys or as keys × queries."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..calls import DROPOUT_BITS
from ._chunks import find_sequence
from ._rows import ABSENT

_SPARE_BITS = tl.constexpr(32 - DROPOUT_BITS)
_BEYOND_A_TILE = tl.constexpr(1 << 16)

# Declares a kernel that is not compiled anew as the band moves.
over_band = triton.jit(do_not_specialize=["first", "last", "offset"])


class Scoring(NamedTuple):
    scale: float
    softcap: Any  # ABSENT, or a float
    alibi: Any  # ABSENT, or the slopes


class Dropout(NamedTuple):
    seed: Tensor
    threshold: int
    gain: float


@triton.jit
def band(others, sequence, start, own, first, last):
    """The run of `others` that lies `first` to `last` after any position of the span `own`."""
    _, _, low, high = find_sequence(others, sequence, 1)
    size = tl.sum(own[2].to(tl.int32), 0)
    low = tl.maximum(low, start + first)
    return low, tl.where(size > 0, tl.minimum(high, start + size + last), low)


@triton.jit
def _narrowed(lag):
    """Comparing whole tiles in int64 would double their registers."""
    return tl.minimum(tl.maximum(lag, -_BEYOND_A_TILE), _BEYOND_A_TILE).to(tl.int32)


@triton.jit
def _tanh(x):
    """Triton's own is missing from its interpreter. Near 0 the quotient would cancel."""
    square, fall = x * x, tl.exp(-2 * tl.abs(x))
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, tl.where(x < 0, fall - 1, 1 - fall) / (1 + fall))


@triton.jit
def score(products, scoring, head, real, lags, gap, first, last, offset):
    """The scores, with −inf where a key is not allowed, and the slope of the cap.

    `lags` holds j − i within the tile, whose first key lies `gap` after its first query.
    """
    allowed = real & (lags >= _narrowed(first - gap)) & (lags <= _narrowed(last - gap))
    scores, slopes = products * scoring.scale, 1.0
    if scoring.softcap is not ABSENT:
        capped = _tanh(scores * (1 / scoring.softcap))
        scores, slopes = scoring.softcap * capped, tl.where(allowed, 1 - capped * capped, 0.0)
    if scoring.alibi is not ABSENT:
        scores -= tl.load(scoring.alibi + head) * tl.abs(lags + (gap - offset).to(tl.float32))
    return tl.where(allowed, scores, -float("inf")), slopes


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def dropped(weights, dropout, stream, i, j):
    """The weights after dropout, from the same bits as the portable back end draws."""
    if dropout is not None:
        seed = tl.load(dropout.seed).to(tl.uint32, bitcast=True)
        row = _mix(_mix(seed + stream.to(tl.uint32)) + i.to(tl.uint32))
        column = _mix(_mix(seed ^ 0xFFFFFFFF) + j.to(tl.uint32))
        bits = _mix(row ^ column) >> _SPARE_BITS
        weights *= tl.where(bits.to(tl.int32) >= dropout.threshold, dropout.gain, 0.0)
    return weights
