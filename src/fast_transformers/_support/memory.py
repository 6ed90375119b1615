"""Large results reuse memory. The first touch of a fresh page costs more than most kernels do.

The pool holds storages of torch's own, each of exactly one result's size. So a result can be
resized, shared and saved like any tensor.
"""

import threading
from math import prod
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .torch_internals.modes import step_recorder
from .torch_internals.tensors import holders, ordinary

SMALLEST = 1 << 18  # Bytes. The allocator reuses smaller blocks by itself.
MOST_BYTES = 256 << 20  # Held in all. Beyond that, the pool lets go of the least recently used.
MOST_BLOCKS = 128


class _Block:
    def __init__(self, size: int) -> None:
        self.storage = UntypedStorage(size, device="cpu")  # type: ignore[no-untyped-call]
        self.size, self.address = size, self.storage.data_ptr()
        self._holders = holders(self.storage)

    def is_idle(self) -> bool:
        return holders(self.storage) == self._holders

    def is_as_new(self) -> bool:
        """False once it was resized, or given to NumPy or to another process."""
        storage = self.storage
        is_same = (storage.nbytes(), storage.data_ptr()) == (self.size, self.address)
        return is_same and storage.resizable() and not storage.is_shared()


_blocks: list[_Block] = []  # The most recently used comes last.
_lock = threading.Lock()


def empty(like: Tensor, shape: Any, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`. A large CPU tensor takes the memory of a dead one of its size."""
    dtype = dtype or like.dtype
    if (
        not ordinary(like)
        or not SMALLEST <= (size := prod(shape) * dtype.itemsize) <= MOST_BYTES
        or step_recorder()
        or not _lock.acquire(blocking=False)  # A fork may have left it locked for good.
    ):
        return like.new_empty(shape, dtype=dtype)
    try:
        _blocks.append(block := _take(size))
        return like.new_empty(0, dtype=dtype).set_(block.storage, 0, shape)  # type: ignore[call-overload, no-any-return]
    finally:
        _lock.release()


def release() -> None:
    """Frees all that waits."""
    global _blocks
    _blocks = []


def _take(size: int) -> _Block:
    """The latest idle block of this size, since it may still be in a cache. Or else a new one."""
    blocks = _blocks
    for block in blocks[::-1]:
        if block.size == size and block.is_idle():
            blocks.remove(block)
            if block.is_as_new():
                return block
    held = sum(block.size for block in blocks)
    while held + size > MOST_BYTES or len(blocks) >= MOST_BLOCKS:
        held -= blocks.pop(0).size
    return _Block(size)
