"""What `accelerate` assumes of torch's private API."""

import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint

from fast_transformers._support.torch_internals.backward import in_checkpoint
from fast_transformers._support.torch_internals.checkpoints import Lookout
from fast_transformers._support.torch_internals.modes import (
    UnderlyingMode,
    function_modes,
    is_watched,
)
from fast_transformers._support.torch_internals.modules import is_compiled_module
from fast_transformers._support.torch_internals.tracing import (
    inside_compiled_call,
    never_starts_a_graph,
)


def test_our_mode_lies_beneath_those_of_others():
    with torch.device("cpu"), UnderlyingMode():
        assert not is_watched()
        with BaseTorchFunctionMode() as theirs:
            before = function_modes()
            with UnderlyingMode() as ours:
                assert function_modes()[1:] == [ours, theirs] and is_watched()
            assert function_modes() == before
    assert not function_modes()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("outer", [None, True, False])
def test_a_lookout_sees_only_the_checkpoints_that_begin_after_it(outer, reentrant):
    found = []

    def look(lookout, x):
        found.append((lookout.sees_function() or lookout.sees_hooks(), in_checkpoint()))
        return x.sin()

    def function(x):
        with Lookout() as lookout, torch.enable_grad():
            x = checkpoint(look, lookout, look(lookout, x), use_reentrant=reentrant)
            return look(lookout, x)

    x = torch.ones(1, requires_grad=True)
    function(x) if outer is None else checkpoint(function, x, use_reentrant=outer)
    assert found == [(False, outer is not None), (True, True), (False, outer is not None)]
    assert not in_checkpoint()


@pytest.mark.slow
def test_compiled_modules():
    module = nn.ReLU()
    assert is_compiled_module(torch.compile(module, backend="eager"))
    assert not is_compiled_module(module)
    module.compile(backend="eager")
    assert is_compiled_module(module)


def test_a_function_that_starts_no_graph_knows_that_it_is_in_a_compiled_call():
    @never_starts_a_graph
    def shared(x):
        torch._dynamo.graph_break()
        return x + 1, inside_compiled_call()

    graphs, x = [], torch.ones(1)
    compiled = torch.compile(lambda x: shared(x), backend=lambda g, _: graphs.append(g) or g)
    assert compiled(x)[1] and not shared(x)[1] and not graphs
