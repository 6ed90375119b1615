import gc
import os
from collections import Counter

import pytest
import torch
from backends.native.harness import KERNELS, running_on, spying

import fast_transformers.builders  # noqa: F401 (the built-in types must outlive `registry`)
from fast_transformers import use_backend
from fast_transformers.attention_registry import AttentionRegistry, RecurrentAttentionRegistry
from fast_transformers.backends.native import _library

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Or onnxruntime reports each session to its makers.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test marked `sampled(n)`, one case in n stays, and the others join the sweep."""
    seen = Counter()
    for item in items:
        if mark := item.get_closest_marker("sampled"):
            # Steps of the golden ratio cannot fall in with the period of a parameter.
            if seen[item.function] * 0.618 % 1 * mark.args[0] >= 1:
                item.add_marker(pytest.mark.sweep)
            seen[item.function] += 1
    gc.freeze()  # Or every full collection walks through all the libraries and tests again.


@pytest.fixture(autouse=True)
def seeded():
    # `torch.manual_seed` formats a stack trace for each absent device, which takes milliseconds.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)


@pytest.fixture(params=["portable", "native"])
def backend(request):
    """Forces each CPU back end in turn, so that a fallback is an error."""
    with use_backend(request.param):
        yield request.param


@pytest.fixture(params=KERNELS)
def kernels(request):
    """Forces the portable back end, then the native one on each instruction set of this machine."""
    with running_on(request.param):
        yield request.param


@pytest.fixture
def launched():
    """The names of the kernels that Python has called."""
    names = []
    with spying(lambda kernel, _: names.append(kernel)):
        yield names


@pytest.fixture
def use_own_products(monkeypatch):
    """Once called, dense layers take our matrix product, whoever made the processor."""

    def use():
        monkeypatch.setattr(_library, "is_intel", lambda: False)

    return use


@pytest.fixture
def registry(monkeypatch):
    """The registry of parallel attentions, which forgets what the test registers."""
    for known in AttentionRegistry, RecurrentAttentionRegistry:
        for name, table in vars(known).items():
            monkeypatch.setattr(known, name, table.copy())
    return AttentionRegistry


@pytest.fixture
def threads():
    """A setter of torch's thread count, which is put back after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
