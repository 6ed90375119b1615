"""Sends the tests that need Triton's interpreter to a process of their own.

Triton reads TRITON_INTERPRET when it is imported, which torch.compile may have done already. So
another process interprets, and the one that runs pytest keeps its setting.
"""

import inspect
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context

import pytest
from backends.triton import workers

from fast_transformers import use_backend


@pytest.fixture(scope="session")
def interpreter():
    if find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    with ProcessPoolExecutor(1, get_context("spawn"), workers.prepare_to_interpret) as pool:
        yield pool


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Runs a test on the Triton back end: in the interpreter, and on a GPU."""
    if request.param == "cpu":
        request.getfixturevalue("interpreter")
    else:  # Tuning doubles the compiling, and test_tuning.py covers it.
        monkeypatch.setattr("fast_transformers.backends.triton._launch.tunes", lambda device: False)
    with use_backend("triton"):
        yield request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    fixtures = pyfuncitem.funcargs
    if fixtures.get("device") != "cpu":
        return None
    pool = pyfuncitem._request.getfixturevalue("interpreter")
    arguments = {name: fixtures[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    pool.submit(workers.run, str(pyfuncitem.path), pyfuncitem.originalname, arguments).result()
    return True
