import pytest

from fast_transformers._support import devices
from fast_transformers.functional import fused, softmax


@pytest.fixture
def in_bulk(monkeypatch):
    """The CPU works on all chunks at once, as a GPU does."""
    monkeypatch.setattr(devices, "in_bulk", lambda x: True)


@pytest.fixture
def like_a_gpu(in_bulk, monkeypatch):
    """The CPU takes every path of a GPU, and torch's own kernels stand in for the fused ones."""
    monkeypatch.setattr(devices, "is_gpu", lambda x: True)
    monkeypatch.setattr(softmax, "_suits_sdpa", fused.serves)
