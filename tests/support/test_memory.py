"""Large results take the memory of dead ones, and of no others."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fast_transformers._support import memory

LIKE, SHAPE = torch.empty(0), (512, 256)


@pytest.fixture(autouse=True)
def fresh():
    memory.release()


def test_memory_is_reused_only_after_its_last_view_has_died():
    x = memory.empty(LIKE, SHAPE)
    address, view = x.data_ptr(), x[3]
    assert x.untyped_storage().nbytes() == x.nbytes and x._base is None
    del x
    other = memory.empty(LIKE, SHAPE)
    assert other.data_ptr() != address
    del view
    assert memory.empty(LIKE, (500, 256)).data_ptr() == address


def test_what_waits_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "MOST_IDLE", 2 << 20)
    tensors = [memory.empty(LIKE, SHAPE) for _ in range(9)] + [memory.empty(LIKE, (1 << 20,))]
    del tensors
    assert 0 < sum(size for size, _ in memory._idle) <= 2 << 20


def test_threads_never_share_a_block():
    def holds_its_value(value):
        return all((memory.empty(LIKE, SHAPE).fill_(value) == value).all() for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(holds_its_value, range(8)))
