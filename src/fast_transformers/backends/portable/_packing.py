"""Packed sequences, spaced out so that no chunk holds tokens of two."""

import torch
from torch import Tensor

from ..calls import Scan, sequences

PER_TOKEN = "q", "k", "v", "log_decay", "beta", "key_mask"  # The fields of a Scan that run along L.


class Packing:
    """Each sequence gets whole chunks of `size` slots; an empty one gets one.

    The host works out only their number. The tables are made on the device, and never read.
    """

    def __init__(self, cu_seqlens: Tensor, length: int, size: int) -> None:
        spans = sequences(cu_seqlens, length)
        self.size = size
        self.count = sum(max(1, -((start - stop) // size)) for start, stop in spans)
        chunks = ((cu_seqlens.diff() + (size - 1)) // size).clamp(min=1)
        ends = chunks.cumsum(0)
        self.first_chunks, self.last_chunks = ends - chunks, ends - 1
        numbers = torch.arange(self.count, device=cu_seqlens.device)
        self.owners = torch.searchsorted(ends, numbers, right=True)
        self.begins = self.first_chunks[self.owners] == numbers
        tokens = torch.arange(length, device=cu_seqlens.device)
        shifts = self.first_chunks * size - cu_seqlens[:-1]
        self.slots = tokens + shifts[torch.searchsorted(cu_seqlens, tokens, right=True) - 1]

    def spaced(self, call: Scan) -> Scan:
        """The call with its tokens in their slots, and in the others zeros, which write nothing."""
        total = self.count * self.size
        if total == call.q.shape[1]:
            return call
        spaced = {
            name: x.new_zeros(1, total, *x.shape[2:]).index_copy_(1, self.slots, x)
            for name in PER_TOKEN
            if (x := getattr(call, name)) is not None
        }
        return call._replace(**spaced)

    def at_first_chunks(self, states: Tensor) -> Tensor:
        """A row per sequence to a row per chunk, with zeros where no sequence begins."""
        zeros = states.new_zeros(self.count, *states.shape[1:])
        return zeros.index_copy_(0, self.first_chunks, states)
