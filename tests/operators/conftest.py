import pytest

from fast_transformers import use_backend
from fast_transformers.backends.native import _library


@pytest.fixture(params=["portable", *_library.supported_builds()])
def kernels(request, monkeypatch):
    """Forces the portable back end, then the native one on each instruction set of this machine."""
    if request.param != "portable":
        build = _library.Build(request.param)
        monkeypatch.setattr(_library, "active", lambda: build)
    with use_backend("portable" if request.param == "portable" else "native"):
        yield request.param
