"""The counter-based generator behind attention dropout. Every back end draws these same bits."""

from torch import Tensor

from ..calls import DROPOUT_BITS


def _shift(x: Tensor, bits: int) -> Tensor:
    """A logical shift to the right, which int32 lacks."""
    return (x >> bits) & ((1 << (32 - bits)) - 1)


def _mix(x: Tensor) -> Tensor:
    """A bijection of int32 in which each input bit flips about half of the output bits."""
    x = (x ^ _shift(x, 16)) * 0x7FEB352D
    x = (x ^ _shift(x, 15)) * (0x846CA68B - (1 << 32))
    return x ^ _shift(x, 16)


def random_bits(seed: Tensor, stream: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """DROPOUT_BITS bits for each (stream n·H + h, query position, key position); they broadcast."""
    row = _mix(_mix(seed + stream.int()) + query.int())
    column = _mix(_mix(~seed) + key.int())
    return _shift(_mix(row ^ column), 32 - DROPOUT_BITS)
