"""What is taken out of a weight before it is rounded, found from the weight alone.

A rounded row errs in proportion to its whole length, and so does the input's. If all columns have
the same spread, and their own spreads multiply the input, then the error is a fixed share of the
terms that the product sums, in whatever units each column is. What all rows have in common tells
no two outputs apart, however large it is, so it stays in floats.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

_ENTRIES_AT_ONCE = 1 << 16
_TINY = torch.finfo(torch.float64).tiny


class Balance(NamedTuple):
    """weight = shares[:, None] · centre + rest · spreads, where only `rest` is rounded."""

    shares: Tensor  # (outputs,): about 1, but 0 for a row of zeros and small for a small row
    centre: Tensor  # (inputs,)
    spreads: Tensor  # (inputs,): 0 for a column that has no rest


def balance(weight: Tensor) -> Balance:
    """Its sums are in float64, so that their order leaves no trace in the result."""
    at_once = max(_ENTRIES_AT_ONCE // weight.shape[1], 1)

    def pieces() -> Iterator[Tensor]:
        return (rows.double() for rows in weight.split(at_once))

    says = _says(pieces).split(at_once)
    total = torch.cat(says).sum().clamp(min=_TINY)
    moments = (
        torch.stack([say @ rows, say @ rows.square()])
        for say, rows in zip(says, pieces(), strict=True)
    )
    centre, squares = reduce(torch.add, moments) / total
    # A row's share is the one that leaves the least of it, in units of each column's spread.
    variances = (squares - centre.square()).maximum(squares * 2**-24)
    direction = centre / variances.clamp(min=_TINY)
    direction /= (direction @ centre).clamp(min=2**-24)
    centre = centre.float()

    shares, variances, peaks = [], torch.zeros_like(squares), torch.zeros_like(squares)
    for say, rows in zip(says, pieces(), strict=True):
        shares.append((rows @ direction).float())
        rests = rows.addr(shares[-1].double(), centre.double(), alpha=-1).square_()
        rests *= say[:, None]
        variances += rests.sum(0) / total
        peaks = peaks.maximum(rests.amax(0))
    # In a column that few rows use, an entry must not outweigh all the rest of its row.
    variances = variances.maximum(peaks / len(peaks)).maximum(squares * 2**-24)
    return Balance(torch.cat(shares), centre, variances.sqrt().float())


def _says(pieces: Callable[[], Iterator[Tensor]]) -> Tensor:
    """How much each row counts: 0 if it is zeros, and no more than the median one if it is large.

    It must be large both as it stands and in the columns' typical units. These are geometric means,
    which an outlier hardly moves.
    """
    exponents = (rows.view(torch.int64) >> 52 & 2047 for rows in pieces())  # 0 only for a zero
    sums = (torch.stack([x.sum(0), x.clamp_(max=1).sum(0)]) for x in exponents)
    totals, counts = reduce(torch.add, sums).double()
    typical = ((totals - 1023 * counts) / counts.clamp(min=1)).round()
    units = torch.stack([torch.ones_like(typical), (-2 * typical).exp2()], 1)
    sizes = torch.cat([rows.square() @ units for rows in pieces()])
    sizes = sizes.where(sizes > 0, torch.nan)
    return (sizes.nanmedian(0).values / sizes).amax(1).clamp(max=1).nan_to_num(0)
