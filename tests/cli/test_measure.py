import ctypes
import inspect
import subprocess
import sys

import pytest
import torch

from fast_transformers.cli import _measure
from fast_transformers.cli._measure import peak_bytes, seconds

MIB = 2**20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory counts")


def test_seconds_is_the_median_of_the_calls_within_the_budget(monkeypatch):
    durations, clock = iter([5, 1, 2, 1, 9, 100]), [0]
    monkeypatch.setattr(_measure.time, "perf_counter", lambda: clock[-1])

    def work():
        clock.append(clock[-1] + next(durations))

    assert seconds(work, budget=10) == 2
    assert seconds(work, budget=0) == 100


def allocate_in_c(size, pieces):
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    blocks = [ctypes.c_void_p(libc.malloc(size // pieces)) for _ in range(pieces)]
    for block in blocks:
        ctypes.memset(block, 1, size // pieces)
    for block in blocks:
        libc.free(block)


SCRIPT = f"""
import ctypes
from fast_transformers.cli._measure import peak_bytes
{inspect.getsource(allocate_in_c)}
for pieces in 1, 1024:  # Mapped afresh, and taken from malloc's heap.
    for size in 96, 48, 48:
        print(peak_bytes(lambda: allocate_in_c(size << 20, pieces)) / 2**20)
"""


@on_linux
def test_the_peak_counts_what_c_allocates_and_frees_each_time():
    # In a fresh process, as in use: a fragmented heap has free room in pages that stay resident.
    peaks = subprocess.check_output([sys.executable, "-c", SCRIPT]).split()
    assert list(map(float, peaks)) == pytest.approx(2 * [96, 48, 48], rel=0.1)


@on_linux
def test_the_peak_counts_the_result_but_not_the_inputs():
    x = torch.ones(8 * MIB)
    assert peak_bytes(x.neg) / MIB == pytest.approx(32, rel=0.1)
    assert peak_bytes(x.neg_) < 2 * MIB


def test_the_peak_is_none_where_it_cannot_be_known(monkeypatch):
    monkeypatch.setattr(_measure, "_reset_resident_peak", lambda: False)
    calls = []
    assert peak_bytes(lambda: calls.append(1)) is None
    assert calls == [1]
