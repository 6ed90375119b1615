"""Large results reuse memory. The first touch of a fresh page costs more than most kernels do."""

from collections import deque
from contextlib import suppress
from math import prod
from typing import Any
from weakref import finalize

import torch
from torch import Tensor

from .torch_internals.modes import step_recorder
from .torch_internals.tensors import ordinary

SMALLEST = 1 << 18  # Bytes. The allocator reuses smaller blocks by itself.
MOST_IDLE = 256 << 20  # Bytes that wait for reuse. Beyond them, the oldest blocks are freed.

# A tensor may die in any thread at any time, and each single change to a deque is safe from that.
_idle: deque[list[Any]] = deque()


def empty(like: Tensor, shape: Any, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`. A large CPU tensor gives its memory back here when it dies."""
    dtype = dtype or like.dtype
    if not ordinary(like) or (size := prod(shape) * dtype.itemsize) < SMALLEST or step_recorder():
        return like.new_empty(shape, dtype=dtype)
    block = _take(size)
    part = block[:size]
    finalize(part, _give_back, block).atexit = False
    return like.new_empty(0, dtype=dtype).set_(torch.from_numpy(part).untyped_storage(), 0, shape)  # type: ignore[call-overload, no-any-return]


def release() -> None:
    """Frees all that waits."""
    _idle.clear()


def _take(size: int) -> Any:
    """The latest block that fits, since it may still be in a cache."""
    for entry in reversed(list(_idle)):
        length, holder = entry
        if size <= length <= 2 * size:
            with suppress(IndexError):  # Another thread was quicker.
                block = holder.pop()
                entry[0] = 0
                return block
    step = 1 << size.bit_length() - 3  # Batches differ in length, so leave some room.
    return torch.empty(-(-size // step) * step, dtype=torch.uint8, device="cpu").numpy()


def _give_back(block: Any) -> None:
    if len(block) > MOST_IDLE:
        return
    _idle.append([len(block), [block]])
    with suppress(IndexError):
        while not _idle[0][0] or len(_idle) > 64 or sum(x[0] for x in list(_idle)) > MOST_IDLE:
            _idle.popleft()
