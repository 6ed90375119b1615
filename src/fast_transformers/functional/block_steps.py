"""The summaries of blocks that a state keeps, so that a step reads only the blocks that it chooses.

They are bytes (N, G, T // size, ·) for a cache of T positions. Entry c holds the float32 centres of
the block whose last key lies between positions c · size and (c + 1) · size, or zeros. So they grow
alike for all samples, whatever their padding, and no entry is written twice. A block without an
entry yet is among the recent ones, which need no score.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._replay.cache import keep_up
from .._support.torch_internals.modes import step_recorder
from ..backends import calls, int8, native
from .blocks import centre_count, recent_count

_LINE = 64  # Bytes.


class Summarized(NamedTuple):
    """`blocks` of `softmax_attention`, for one query at the last key."""

    size: int
    top: int
    summaries: Tensor

    def attend(self, call: calls.Softmax) -> tuple[Tensor, Tensor]:
        """The output and the lse."""
        counts = centre_count(self.size), recent_count(self.top), self.top
        return native.block_step(call, self.summaries, self.size, *counts)


def is_summaries(x: Tensor) -> bool:
    return x.dtype is torch.uint8 and x.dim() == 4


def summarized(keys: Tensor, real: Tensor | None, size: int, before: Tensor | None) -> Tensor:
    """The summaries of a cache (N, G, T, ·). `before` are those of all its keys but the last."""
    (batch, heads, length, _), centres = keys.shape, centre_count(size)
    slots = 1 << (centres - 1).bit_length()
    entry = -(-4 * slots * int8.channels(keys) // _LINE) * _LINE
    expected = batch, heads, (length - 1) // size, entry
    if before is not None and before.shape == expected and before.stride(3) == 1:
        summaries, only_new = keep_up(before, keys, size), True
    else:
        if recorder := step_recorder():
            recorder.holds_up_to(keys, 0)  # Their number would be fixed.
        shape = batch, heads, length // size, entry
        summaries, only_new = keys.new_empty(shape, dtype=torch.uint8), False
    native.summarize_blocks(keys.transpose(1, 2), real, summaries, size, centres, only_new)
    return summaries
