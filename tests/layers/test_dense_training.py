"""Training through the dense kernels gives the modules' gradients, however they are asked for."""

from contextlib import nullcontext
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import (
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

from fast_transformers import use_backend
from fast_transformers._layers.blocks import EncoderBlock
from fast_transformers._layers.dense import add_dropped
from fast_transformers.backends import native
from fast_transformers.backends.native import _dense, _library
from fast_transformers.functional import dense

each_build = pytest.mark.parametrize("kernels", _library.supported_builds(), indirect=True)
WIDTH, RATE = 20, 0.25
STYLES = {
    "stock": {},
    "gelu": {"activation": "gelu", "bias": False},
    "silu": {"activation": "silu", "normalization": "rms"},
    "modern": {"activation": "swiglu", "normalization": "rms", "norm_first": True},
}
each_style = pytest.mark.parametrize("style", STYLES)
both_orders = pytest.mark.parametrize("style", ["stock", "modern"])


@pytest.fixture
def launched(launched, monkeypatch):
    """Here the kernels take tensors of any size."""
    for module in native, _dense:
        monkeypatch.setattr(module, "outruns_torch", lambda x, weight: True)
    monkeypatch.setattr(dense, "SMALLEST_TRAINED_PRODUCT", 1)
    monkeypatch.setattr(dense, "SMALLEST_TRAINED", 1)
    return launched


class FeedForward(EncoderBlock):
    def __init__(self, style="stock", rate=RATE):
        super().__init__(None, WIDTH, 27, rate, **STYLES[style])
        for parameter in self.norm2.parameters():
            nn.init.normal_(parameter)
        del self.norm1

    def forward(self, x):
        return self._feed_forward(self.norm2, x)


class Replayed(nn.Module):
    """Multiplies by the masks that a block draws after `torch.manual_seed(0)`."""

    def __init__(self, rate):
        super().__init__()
        self.inner = nn.Dropout(rate)

    def forward(self, x):
        ones = torch.ones(x.shape)
        return x * add_dropped(None, 0 * ones, ones, self.inner)


def plain(block):
    """The same function in float64, which takes no kernel but to draw the masks."""
    block = deepcopy(block).double()
    block.dropout = Replayed(block.dropout.p)
    return block


def inputs(dtype=torch.float32, rows=70):
    return torch.randn(2, rows, WIDTH, dtype=dtype, requires_grad=True)


def seeded(function, x):
    torch.manual_seed(0)
    return function(x)


def loss_of(y):
    return (y * torch.arange(y.numel()).view(y.shape).sin().to(y.dtype)).sum()


def results(block, x, function=None, backward=nullcontext):
    """The output, then the gradients of x and of each parameter that has one."""
    x = x.detach().to(block.linear1.weight.dtype).requires_grad_(x.requires_grad)
    block.zero_grad()
    y = seeded(block if function is None else function, x)
    with backward():
        loss_of(y).backward()
    return [y.detach(), *(t.grad for t in [x, *block.parameters()] if t.requires_grad)]


def assert_same(got, expected, tolerance=1e-5):
    for ours, exact in zip(got, expected, strict=True):
        assert (ours - exact).norm() <= tolerance * exact.norm()


@each_build
@each_style
@pytest.mark.parametrize("rate", [0, RATE])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 2e-3)]
)
def test_gradients(kernels, launched, style, rate, dtype, tolerance):
    block, x = FeedForward(style, rate).to(dtype), inputs(dtype)
    got = results(block, x)
    assert launched.count("linear") == 6
    assert launched.count("norm_backward") == 1
    assert launched.count("activate_backward") == 1 + (rate > 0)
    assert_same(got, results(plain(block), x), tolerance)


@each_style
@pytest.mark.parametrize("trained", ["x", "linear1.weight", "linear2.weight", "norm2.weight"])
def test_frozen_tensors(launched, style, trained):
    block, x = FeedForward(style), inputs()
    for name, tensor in [("x", x), *block.named_parameters()]:
        tensor.requires_grad_(name == trained)
    assert_same(results(block, x), results(plain(block), x))


@each_build
def test_masks_are_fair_and_follow_the_seed(kernels, launched):
    ones = torch.ones(400, 300)
    first, second = seeded(Replayed(RATE), ones), Replayed(RATE)(ones)
    assert launched == ["activate"] * 2
    assert_close(first.unique(), torch.tensor([0, 1 / (1 - RATE)]))
    assert first.mean() == pytest.approx(1, abs=0.01)
    for other in second, first.roll(1, 0), first.roll(1, 1):
        assert (first * other).mean() == pytest.approx(1, abs=0.015)
    with use_backend("portable"):
        assert torch.equal(seeded(Replayed(RATE), ones), first)


@both_orders
def test_no_mask_is_stored(launched, style):
    y = FeedForward(style)(inputs())
    nodes, saved = [y.grad_fn], {}
    for node in nodes:
        nodes += [parent for parent, _ in node.next_functions if parent]
        saved |= {
            x.data_ptr(): x.shape[-1]
            for x in getattr(node, "saved_tensors", ())
            if x is not None and x.dim() == 3
        }
        assert type(node).__name__.startswith(("_", "AccumulateGrad"))
    # The input, the other side of the norm, and both sides of the activation.
    assert sorted(saved.values()) == [WIDTH, WIDTH, 27, 54 if style == "modern" else 27]


@each_style
def test_second_derivatives(launched, style):
    def penalised(block):
        def function(x):
            y = block(block(x))  # Twice, so that one input of a norm depends on another.
            first = torch.autograd.grad(loss_of(y), [x, *block.parameters()], create_graph=True)
            return y + sum(gradient.square().mean() for gradient in first)

        return results(block, x, function)

    block, x = FeedForward(style), inputs(rows=5)
    got = penalised(block)
    assert "norm" in launched
    assert_same(got, penalised(plain(block)), 1e-4)


@both_orders
def test_batched_gradients(launched, style):
    block, x = FeedForward(style), inputs(rows=5)
    y, wanted = block(x), [x, *block.parameters()]
    cotangents = torch.randn(3, *y.shape)
    pull = partial(torch.autograd.grad, y, wanted, retain_graph=True)
    expected = [torch.stack(parts) for parts in zip(*map(pull, cotangents), strict=True)]
    assert_same(pull(cotangents, is_grads_batched=True), expected)
    assert_same(torch.vmap(pull)(cotangents), expected)


def count_flops():
    return FlopCounterMode(display=False)


def save_products_and_draws():
    saved = [torch.ops.aten.addmm.default, torch.ops.aten.randint.default]
    return create_selective_checkpoint_contexts(saved)


@both_orders
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": save_products_and_draws},
    ],
)
@pytest.mark.parametrize(
    "watcher", ["none", "portable", "device", "mode", "hook", "dropout", "global hook"]
)
def test_a_checkpoint_changes_nothing_whoever_watches_its_first_pass(
    launched, style, options, watcher
):
    block, x = FeedForward(style), inputs()
    watch = {
        "none": nullcontext,
        "portable": partial(use_backend, "portable"),
        "device": partial(torch.device, "cpu"),
        "hook": partial(block.norm2.register_forward_hook, lambda *_: None),
        "mode": BaseTorchFunctionMode,
        "dropout": partial(block.dropout.register_forward_hook, lambda *_: None),
        "global hook": partial(nn.modules.module.register_module_forward_hook, lambda *_: None),
    }[watcher]

    def checkpointed(x):
        with watch():
            return checkpoint(block, x, **options)

    got = results(block, x, checkpointed)
    assert watcher == "portable" or (launched.count("linear") >= 6 and "norm_backward" in launched)
    assert_same(got, results(block, x))


@both_orders
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_may_be_watched_in_its_backward_pass_alone(launched, style, reentrant):
    block, x = FeedForward(style), inputs()
    checkpointed = partial(checkpoint, block, use_reentrant=reentrant)
    assert_same(results(block, x, checkpointed, count_flops), results(block, x))


@both_orders
@pytest.mark.parametrize("child", ["linear1", "linear2", "norm2"])
def test_a_hook_sees_its_module_and_changes_no_mask(launched, style, child):
    block, x, seen = FeedForward(style), inputs(), []
    expected = results(block, x)
    getattr(block, child).register_forward_hook(lambda *_: seen.append(child))
    assert_same(results(block, x), expected)
    assert seen == [child]


def test_hooks_and_patches_see_the_dropout(launched, monkeypatch):
    block, x, seen = FeedForward(), inputs(), []
    with block.dropout.register_forward_hook(lambda module, *_: seen.append(module)):
        block(x)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        block(x)
    assert seen.count(block.dropout) == 4
    monkeypatch.setattr(functional, "dropout", lambda x, *_: x)
    assert_close(block(x), block.eval()(x))


@both_orders
def test_gradients_off_draw_the_same_masks(launched, style):
    block, x = FeedForward(style), inputs()
    with torch.no_grad():
        without = seeded(block, x)
    assert torch.equal(without, seeded(block, x))


@both_orders
def test_an_output_may_be_changed_in_place(launched, style):
    block, x = FeedForward(style), inputs()
    expected = results(block, x, lambda x: block(x).relu())
    assert_same(results(block, x, lambda x: block(x).relu_()), expected)


def test_a_weight_that_changes_before_the_backward_pass_is_an_error(launched):
    block = FeedForward()
    first, second = block(inputs()), block(inputs())
    block.norm2.weight.data = torch.ones(3)
    with pytest.raises(RuntimeError, match=r"was \(20,\) in the forward pass"):
        first.sum().backward()
    block.norm2.weight.data = torch.ones(WIDTH)
    block.linear1.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.sum().backward()


def test_counters_and_the_profiler_see_the_products(launched):
    block, x = FeedForward(), inputs()
    product = 2 * x.numel() * 27
    with count_flops() as both:
        block(x).sum().backward()
    y = block(x)
    with count_flops() as backward:
        y.sum().backward()
    assert (both.get_total_flops(), backward.get_total_flops()) == (6 * product, 4 * product)
    with torch.profiler.profile() as profile:
        block(x).sum().backward()
    names = [event.name.removeprefix("fast_transformers::") for event in profile.events()]
    assert names.count("linear") == names.count("linear_backward") == 2


@both_orders
def test_transforms_get_the_modules_and_compilers_the_kernels(launched, style):
    block, x = FeedForward(style, 0), inputs()
    expected = results(block, x)
    launched.clear()
    assert_same([torch.func.grad(lambda x: loss_of(block(x)))(x)], expected[1:2])
    assert not launched
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    assert_same(results(block, x, compiled), expected)
    assert launched.count("linear") == 6 and "norm_backward" in launched
    block.dropout.p = RATE
    assert not torch.equal(compiled(x), compiled(x))


@both_orders
def test_autocast_keeps_the_modules_dtypes_and_the_masks(launched, style):
    block, x = FeedForward(style), inputs()
    got = results(block, x, torch.autocast("cpu")(block.forward))
    assert launched.count("linear") == 6
    assert got[0].dtype is torch.float32
    assert_same(got, results(block, x), 0.1)
