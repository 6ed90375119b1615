"""Gradients pass through an int8 product as through the floats that it stands for."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fast_transformers.backends import int8 as formats
from fast_transformers.backends.portable import ACTIVATIONS
from fast_transformers.functional import int8

SHAPE = 320, 72


@pytest.fixture
def packed():
    return formats.pack(torch.randn(SHAPE) / 8)


def floats(packed):
    return formats.unpack(packed, torch.arange(SHAPE[0]), SHAPE[1])


def gradients(function, dtype=torch.float32):
    """Of x and the bias. They and the result's gradient are the same in each call."""
    draw = {"generator": torch.Generator().manual_seed(0)}
    inputs = [torch.randn(x, **draw).to(dtype).requires_grad_() for x in ((2, 9, 72), (320,))]
    y = function(*inputs)
    y.backward(torch.randn(y.shape, **draw).to(y.dtype))
    assert all(x.grad.dtype is dtype for x in inputs)
    return [x.grad for x in inputs]


def assert_near(found, expected):
    for ours, right in zip(found, expected, strict=True):
        assert (ours - right).norm() < 0.03 * right.norm()


@pytest.mark.parametrize("activation", ["none", "gelu", "tanhgelu", "silu", "swiglu", "geglu"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_they_are_those_of_the_floats(kernels, packed, activation, precision):
    expected = gradients(lambda x, bias: ACTIVATIONS[activation](x @ floats(packed).t() + bias))
    product = torch.autocast("cpu", enabled=precision == "autocast")(int8.linear)
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    assert_near(gradients(lambda x, b: product(x, packed, b, SHAPE, activation), dtype), expected)


@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "compile", "in place"])
def test_tools_leave_them_as_they_are(packed, how):
    def product(x, bias):
        return int8.linear(x, packed, bias, SHAPE)

    tools = {
        "checkpoint": lambda *x: checkpoint(product, *x, use_reentrant=False),
        "reentrant": lambda *x: checkpoint(product, *x, use_reentrant=True),
        "compile": lambda *x: torch.compile(product, backend="aot_eager", fullgraph=True)(*x),
        "in place": lambda *x: product(*x).add_(1),
    }
    assert all(map(torch.equal, gradients(tools[how]), gradients(product)))


def test_only_the_bytes_are_saved(packed):
    saved, x = [], torch.randn(5, 72, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = int8.linear(x, packed, torch.zeros(320, requires_grad=True), SHAPE)
    assert [x.data_ptr() for x in saved] == [packed.data_ptr()]
    y.sum().backward()  # Its gradient has strides of zero.
    assert_near([x.grad], [floats(packed).sum(0).expand(5, 72)])


def test_the_bias_alone_trains(packed):
    bias = torch.zeros(320, requires_grad=True)
    int8.linear(torch.randn(72), packed, bias, SHAPE).sum().backward()
    assert torch.equal(bias.grad, torch.ones(320))


def test_transforms_and_second_derivatives_see_the_floats(packed):
    def product(x):
        return int8.linear(x, packed, None, SHAPE)

    x, weight = torch.randn(72, requires_grad=True), floats(packed)
    jacobians = [way(product)(x.detach()) for way in (torch.func.jacrev, torch.func.jacfwd)]
    jacobians.append(torch.autograd.functional.jacobian(product, x, vectorize=True))
    assert_near(jacobians, 3 * [weight])
    (slope,) = torch.autograd.grad(product(x).square().sum() / 2, x, create_graph=True)
    assert_near(torch.autograd.grad(slope[0], x), [weight.t() @ weight[:, 0]])


@pytest.mark.parametrize("rows", [(), (3,), (2, 300)], ids=str)
@pytest.mark.parametrize("trained", ["x bias down up", "down up", "x", "up"])
def test_an_adapter_in_the_same_call_changes_nothing(kernels, packed, rows, trained):
    shapes = {"x": (*rows, 72), "bias": (320,), "down": (16, 72), "up": (320, 16)}
    given = [torch.randn(shape, requires_grad=name in trained) for name, shape in shapes.items()]
    (x, bias, down, up), gradient = given, torch.randn(*rows, 320)
    assert int8.suits_adapted(x, bias, down, up, SHAPE)
    apart = int8.linear(x, packed, bias, SHAPE) + 0.3 * x @ down.t() @ up.t()
    together = int8.adapted(x, packed, bias, down, up, 0.3).add_(0)
    inputs = [y for y in given if y.requires_grad]
    results = ([y, *torch.autograd.grad(y, inputs, gradient)] for y in (together, apart))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
