from collections import Counter
from importlib import import_module

import pytest

from fast_transformers import use_backend
from fast_transformers._accelerate.padding._budget import Budget
from fast_transformers._accelerate.routes import limits
from fast_transformers.backends import native


@pytest.fixture
def any_size(monkeypatch):
    """Routes calls that would be too small to gain."""
    monkeypatch.setattr(limits, "SMALLEST_ATTENTION", 0)
    monkeypatch.setattr(limits, "SMALLEST_LAYER", 0)


@pytest.fixture
def any_padding(monkeypatch):
    """Skips padding that would be too little to gain."""
    monkeypatch.setattr(Budget, "pays", lambda *_: True)


@pytest.fixture
def routes_alone(monkeypatch):
    """No model has a counterpart, as under a hook or an adapter."""
    monkeypatch.setattr("fast_transformers._accelerate.huggingface.routes.part_for", lambda _: None)


@pytest.fixture
def any_processor(monkeypatch):
    """Routes dense layers even where torch's products are as fast."""
    monkeypatch.setattr(native, "torch_is_tuned", lambda dtype: False)


@pytest.fixture
def ran(monkeypatch):
    """Counts the routed calls. Attention is forced onto the native kernels."""
    counts = Counter()

    def spy(kernel, module, name):
        function = getattr(import_module(f"fast_transformers.{module}"), name)

        def counted(*args, **kwargs):
            counts[kernel] += 1
            with use_backend("native"):
                return function(*args, **kwargs)

        monkeypatch.setattr(f"fast_transformers.{module}.{name}", counted)

    for module in "functional.sdpa", "_accelerate.padding._lazy":
        spy("softmax", module, "softmax_attention")
    spy("scan", "_accelerate.huggingface.scans", "delta_attention")
    spy("linear", "backends.native", "linear")
    return counts
