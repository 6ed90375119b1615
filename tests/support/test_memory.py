"""Large results take the memory of dead ones, and of no others. They are tensors like any."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fast_transformers import accelerate
from fast_transformers._support import memory

LIKE, SHAPE = torch.empty(0), (512, 256)


@pytest.fixture(autouse=True)
def fresh():
    memory.release()


def test_memory_is_reused():
    memory.empty(LIKE, SHAPE).fill_(7)
    (block,) = memory._blocks
    x = memory.empty(LIKE, SHAPE[::-1])
    assert x.data_ptr() == block.address and (x == 7).all() and x._base is None


@pytest.mark.parametrize(
    "holder",
    [
        lambda x: x[3],
        lambda x: x.data,
        lambda x: x.untyped_storage(),
        lambda x: x.numpy(),
        lambda x: torch.empty(0).set_(x),
        lambda x: x.requires_grad_().sin(),
        torch.utils.dlpack.to_dlpack,
    ],
)
def test_memory_is_not_reused_while_anything_holds_it(holder):
    x = memory.empty(LIKE, SHAPE)
    address, _held = x.data_ptr(), holder(x)
    del x
    assert memory.empty(LIKE, SHAPE).data_ptr() != address


def saved(x):
    torch.save(x, file := io.BytesIO())
    return file.getvalue()


USES = {
    "grow": lambda x: x.resize_(2, *SHAPE)[0],
    "out": lambda x: torch.cat([x.clone()] * 2, out=x.resize_(0)),
    "set": lambda x: x.set_(x.untyped_storage(), 0, (2, *SHAPE))[0],
    "free": lambda x: x.untyped_storage().resize_(0).nbytes(),
    "share": lambda x: (x.share_memory_(), x.is_shared()),
    "numpy": lambda x: torch.from_numpy(x.numpy()),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)).resize_(2, *SHAPE)[0],
    "copy": lambda x: copy.deepcopy(x).resize_(2, *SHAPE)[0],
    "save": lambda x: (len(saved(x)), torch.load(io.BytesIO(saved(x)))),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_result_is_an_ordinary_tensor_and_so_is_the_next(use):
    values = torch.randn(SHAPE)
    memory.empty(LIKE, (600, 256))  # A larger block must not show in a file's size.
    for _ in range(2):
        x = memory.empty(LIKE, SHAPE).copy_(values)
        storage = x.untyped_storage()
        assert storage.nbytes() == x.nbytes and storage.resizable() and not x.is_shared()
        torch.testing.assert_close(use(x), use(values.clone()), atol=0, rtol=0)
        del x, storage


@torch.no_grad()
def test_an_accelerated_result_can_be_resized(monkeypatch):
    monkeypatch.setattr("fast_transformers.backends.native.torch_is_tuned", lambda dtype: False)
    accelerate(model := torch.nn.Linear(512, 512))
    y = model(x := torch.randn(512, 512))
    assert y.data_ptr() in [block.address for block in memory._blocks]
    assert torch.equal(torch.cat([x, x], out=y.resize_(0))[512:], x)


def test_what_is_held_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "MOST_BYTES", 2 << 20)
    tensors = [memory.empty(LIKE, SHAPE) for _ in range(9)] + [memory.empty(LIKE, (1 << 20,))]
    del tensors
    assert 0 < sum(block.size for block in memory._blocks) <= 2 << 20


def test_batches_of_many_lengths_leave_few_blocks_and_sizes_in_turn_keep_theirs():
    for length in range(512, 532):
        addresses = {memory.empty(LIKE, (length, x)).data_ptr() for x in [256, 384] * 20}
        assert len(addresses) == 2
    assert len(memory._blocks) <= 4


def test_threads_never_share_a_block():
    def holds_its_value(value):
        return all((memory.empty(LIKE, SHAPE).fill_(value) == value).all() for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(holds_its_value, range(8)))
