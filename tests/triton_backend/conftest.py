"""Sends the tests that need Triton but no GPU to a process of their own.

Triton reads TRITON_INTERPRET when it is imported, which torch.compile may have done already. So
one process interprets and another compiles, and the one that runs pytest keeps its setting.
"""

import inspect
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context

import pytest
from triton_backend import workers

from fast_transformers import use_backend


def _worker(prepare):
    if find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    with ProcessPoolExecutor(1, get_context("spawn"), prepare) as pool:
        yield pool


@pytest.fixture(scope="session")
def interpreter():
    yield from _worker(workers.prepare_to_interpret)


@pytest.fixture(scope="session")
def compiler():
    yield from _worker(workers.prepare_to_compile)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the Triton back end: in the interpreter, and on a GPU."""
    if request.param == "cpu":
        request.getfixturevalue("interpreter")
    with use_backend("triton"):
        yield request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    fixtures = pyfuncitem.funcargs
    if "compiler" in fixtures:
        pool = fixtures["compiler"]
    elif fixtures.get("device") == "cpu":
        pool = pyfuncitem._request.getfixturevalue("interpreter")
    else:
        return None
    arguments = {name: fixtures[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    pool.submit(workers.run, str(pyfuncitem.path), pyfuncitem.originalname, arguments).result()
    return True
