"""What `accelerate` assumes of torch's private API."""

import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode

from fast_transformers._support import torch_internals as internals


def test_function_modes():
    with torch.device("cpu"), BaseTorchFunctionMode() as mode:
        device, innermost = internals.function_modes()
    assert innermost is mode and not internals.function_modes()
    assert internals.sets_default_device(device) and not internals.sets_default_device(mode)
    with mode:
        assert internals.has_function_mode()
        mode.spares_kernels = True
        assert not internals.has_function_mode()


@pytest.mark.sweep
def test_compiled_modules():
    module = nn.ReLU()
    assert internals.is_compiled_module(torch.compile(module, backend="eager"))
    assert not internals.is_compiled_module(module)
    module.compile(backend="eager")
    assert internals.is_compiled_module(module)


def test_a_function_that_starts_no_graph_knows_that_it_is_in_a_compiled_call():
    @internals.never_starts_a_graph
    def shared(x):
        torch._dynamo.graph_break()
        return x + 1, internals.inside_compiled_call()

    graphs, x = [], torch.ones(1)
    compiled = torch.compile(lambda x: shared(x), backend=lambda g, _: graphs.append(g) or g)
    assert compiled(x)[1] and not shared(x)[1] and not graphs
