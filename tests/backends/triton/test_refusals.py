"""What the back end says when it cannot run. None of this needs Triton or a GPU."""

import subprocess
import sys

import pytest
import torch
from oracles import random_qkv

from fast_transformers import use_backend
from fast_transformers.backends import triton as backend
from fast_transformers.functional import linear_attention, softmax_attention
from fast_transformers.functional.softmax import gathered_attention

SMALL = 1, 3, 3, 1, 1, 4, 4


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr(backend, "find_spec", lambda name: object())
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def assert_refused(reason, function, **arguments):
    with use_backend("triton"), pytest.raises(RuntimeError, match=reason):
        function(**arguments)


@pytest.mark.parametrize("function", [softmax_attention, linear_attention])
def test_without_the_package(function, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "pip install triton" in backend.unavailable()
    assert_refused("triton package is not installed", function, **random_qkv(*SMALL))


def test_without_a_gpu(installed, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no NVIDIA GPU" in backend.unavailable()
    assert_refused("TRITON_INTERPRET=1", linear_attention, **random_qkv(*SMALL))


def test_with_an_old_gpu_or_with_cpu_tensors(installed, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "compute capability 7.5" in backend.unavailable()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert backend.unavailable() is None
    assert_refused("tensors are on cpu", linear_attention, **random_qkv(*SMALL))


def test_calls_that_no_kernel_serves(installed, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert backend.unavailable() is None
    assert_refused("q is float64", linear_attention, **random_qkv(*SMALL, torch.float64))
    assert_refused("bfloat16 matrices", linear_attention, **random_qkv(*SMALL, torch.bfloat16))
    assert_refused("q has width 257", softmax_attention, **random_qkv(1, 3, 3, 1, 1, 257, 4))
    assert_refused("v has width 0", linear_attention, **random_qkv(1, 3, 3, 1, 1, 4, 0))
    inputs, zeros = random_qkv(*SMALL), torch.zeros(1, 1, 3, dtype=torch.int64)
    assert_refused("no kernel for mask", softmax_attention, **inputs, mask=torch.zeros(3, 3))
    assert_refused("gathered", gathered_attention, **inputs, groups=zeros, indices=zeros[None])


def test_asking_does_not_import_triton():
    script = (
        "import sys; from fast_transformers.backends.triton import unavailable; "
        "unavailable(); sys.exit('triton' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
