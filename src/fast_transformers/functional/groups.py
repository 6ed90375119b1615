"""Sums over groups of positions, and the way back from groups to positions.

`groups` is an integer (N,H,L). A position whose group is outside 0..C−1 belongs to none.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .checks import accumulation_dtype


def _table_rows(groups: Tensor, n_groups: int) -> Tensor:
    """(N·L·H,): each position's row in a table (N,H,C+1), whose last group takes the strays."""
    batch, heads, _ = groups.shape
    groups = groups.long()
    own = groups.where((groups >= 0) & (groups < n_groups), n_groups)
    first = torch.arange(batch * heads, device=groups.device).view(batch, heads, 1) * (n_groups + 1)
    return (first + own).transpose(1, 2).flatten()


def group_sums(x: Tensor, groups: Tensor, n_groups: int) -> Tensor:
    """(N,H,C,E), in at least float32: the sum of each group's rows of x (N,L,H,E)."""
    batch, _, heads, width = x.shape
    rows = x.flatten(0, 2).to(accumulation_dtype(x.dtype))
    table = rows.new_zeros(batch * heads * (n_groups + 1), width)
    table = table.index_add(0, _table_rows(groups, n_groups), rows)
    return table.view(batch, heads, n_groups + 1, width)[:, :, :-1]


def group_sizes(groups: Tensor, n_groups: int) -> Tensor:
    """Int64 (N,H,C): the number of positions in each group."""
    batch, heads, _ = groups.shape
    rows = _table_rows(groups, n_groups)
    table = rows.new_zeros(batch * heads * (n_groups + 1))
    return table.index_add(0, rows, torch.ones_like(rows)).view(batch, heads, n_groups + 1)[
        ..., :-1
    ]


def spread(y: Tensor, groups: Tensor) -> Tensor:
    """(N,L,H,D): for each position its group's row of y (N,H,C,D), or zeros if it has none."""
    batch, heads, length = groups.shape
    table = pad(y, (0, 0, 0, 1)).flatten(0, 2)
    rows = table.index_select(0, _table_rows(groups, y.shape[2]))
    return rows.view(batch, length, heads, y.shape[3])
