"""What `accelerate` assumes of torch's private API."""

import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode

from fast_transformers._support.torch_internals.modes import (
    function_modes,
    has_function_mode,
    sets_default_device,
)
from fast_transformers._support.torch_internals.modules import is_compiled_module
from fast_transformers._support.torch_internals.tracing import (
    inside_compiled_call,
    never_starts_a_graph,
)


def test_function_modes():
    with torch.device("cpu"), BaseTorchFunctionMode() as mode:
        device, innermost = function_modes()
    assert innermost is mode and not function_modes()
    assert sets_default_device(device) and not sets_default_device(mode)
    with mode:
        assert has_function_mode()
        mode.spares_kernels = True
        assert not has_function_mode()


@pytest.mark.sweep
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
