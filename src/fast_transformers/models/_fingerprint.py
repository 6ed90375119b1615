"""Whether a model's tensors hold what they did. A write through `.data` leaves no other trace."""

import random

import numpy as np
import torch
from torch import Tensor, nn

from .._support.snapshot import held_by, within
from .._support.torch_internals.tensors import stored_in

_WORDS = 1024  # Of 32 bits, in a row.
_ROWS = 512  # That are converted at once, and so stay in the CPU's cache.
# 1,024 words below 2³¹ with factors up to 2¹² add up to at most 2⁵³, which float64 holds exactly.
_FACTORS = [random.Random(seed).sample(range(1, 2**12 + 1), _WORDS) for seed in range(2)]


def fingerprint(model: nn.Module) -> list[Tensor] | None:
    """For each 4 KiB of its tensors, two exact sums of their words, each with a random factor.

    One changed word or two swapped ones always show. Any other change to those 4 KiB goes unseen
    about once in 2²⁴ at worst. None if a tensor does not show its bytes, as a sparse one.
    """
    held = list(within(x for module in model.modules() for x in held_by(module).values()))
    tensors = [*model.parameters(), *model.buffers(), *(x for x in held if isinstance(x, Tensor))]
    tensors = [part for x in tensors for part in stored_in(x)]
    if not all(type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided for x in tensors):
        return None
    device = tensors[0].device if tensors[0].is_cuda else "cpu"  # Others may lack float64.
    factors = torch.tensor(_FACTORS, dtype=torch.float64, device=device)
    scratch = factors.new_empty(_ROWS, _WORDS)
    arrays = (bytearray(x.tobytes()) for x in held if isinstance(x, np.ndarray) and x.size)
    parts = [torch.frombuffer(x, dtype=torch.uint8) for x in arrays]
    for x in tensors:
        data = x.detach().contiguous().view(-1).view(torch.uint8)
        data = data.clone() if data.storage_offset() % 4 else data
        whole = len(data) - len(data) % (4 * _WORDS)
        parts.append(data[whole:].clone())
        for rows in data[:whole].view(torch.int32).view(-1, _WORDS).split(_ROWS):
            words = scratch[: len(rows)].copy_(rows)
            parts += words @ factors[0], words @ factors[1]
    return parts


def are_equal(a: list[Tensor] | None, b: list[Tensor] | None) -> bool:
    return a is not None and b is not None and len(a) == len(b) and all(map(torch.equal, a, b))
