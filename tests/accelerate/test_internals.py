"""What `accelerate` assumes of torch's private API."""

import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint

from fast_transformers._support.torch_internals.backward import checkpoints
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
def test_a_checkpoint_is_the_same_object_in_both_passes(reentrant):
    found = []
    x = torch.ones(1, requires_grad=True)
    y = checkpoint(lambda x: found.append(checkpoints()) or x.sin(), x, use_reentrant=reentrant)
    y.backward()
    (nothing, [first]), (repeated, []) = found
    assert nothing is None and repeated is first
    assert checkpoints() == (None, [])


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
