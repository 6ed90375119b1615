import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Graphs of one test must not serve the next, nor count toward its limit of recompiles."""
    torch.compiler.reset()


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """pytest gives this logger a handler, and torch then prints out every graph and guard."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
        return (yield)
