"""Large results reuse memory. The first touch of a fresh page costs more than most kernels do.

The pool holds storages of torch's own, each of exactly one result's size. So a result can be
resized, shared and saved like any tensor.
"""

import os
import threading
from itertools import count
from math import prod
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .torch_internals.modes import step_recorder
from .torch_internals.tensors import holders, ordinary

SMALLEST = 1 << 18  # Bytes. The allocator reuses smaller blocks by itself.
MOST_BYTES = 256 << 20  # Held in all. Beyond that, the pool lets go of the least recently used.
MOST_BLOCKS = 128
STALE = 24  # Results since a block's last use, which is more than one layer makes.


class _Block:
    def __init__(self, size: int) -> None:
        self.storage = UntypedStorage(size, device="cpu")
        self.size, self.address = size, self.storage.data_ptr()
        self.last_use = 0
        self._holders = holders(self.storage)

    def is_idle(self) -> bool:
        return holders(self.storage) == self._holders

    def is_stale(self, now: int) -> bool:
        return now - self.last_use > STALE and self.is_idle()

    def is_as_new(self) -> bool:
        """False once it was resized, or given to NumPy or to another process."""
        storage = self.storage
        is_same = (storage.nbytes(), storage.data_ptr()) == (self.size, self.address)
        return is_same and storage.resizable() and not storage.is_shared()


_blocks: list[_Block] = []  # The most recently used comes last.
_uses = count()
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # Or a child may inherit the lock from a thread that it lacks.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def empty(like: Tensor, shape: Any, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`. A large CPU tensor takes the memory of a dead one of its size."""
    dtype = dtype or like.dtype
    if (
        not ordinary(like)
        or step_recorder()
        or not SMALLEST <= (size := prod(shape) * dtype.itemsize) <= MOST_BYTES
    ):
        return like.new_empty(shape, dtype=dtype)
    with _lock:
        now = next(_uses)
        _blocks.append(block := _take(size) or _allocate(size, now))
        block.last_use = now
        return like.new_empty(0, dtype=dtype).set_(block.storage, 0, shape)  # type: ignore[call-overload, no-any-return]


def release() -> None:
    """Frees all that waits."""
    with _lock:
        _blocks.clear()


def _take(size: int) -> _Block | None:
    """The latest idle block of this size, since it may still be in a cache."""
    for block in _blocks[::-1]:
        if block.size == size and block.is_idle():
            _blocks.remove(block)
            if block.is_as_new():
                return block
    return None


def _allocate(size: int, now: int) -> _Block:
    if all(block.size != size for block in _blocks):
        # Batches differ in length. Free what an earlier one left, for the allocator to hand back.
        _blocks[:] = [
            block
            for block in _blocks
            if not (size / 2 < block.size < 2 * size and block.is_stale(now))
        ]
    held = sum(block.size for block in _blocks)
    while held + size > MOST_BYTES or len(_blocks) >= MOST_BLOCKS:
        held -= _blocks.pop(0).size
    return _Block(size)
