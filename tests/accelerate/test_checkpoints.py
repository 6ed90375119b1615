"""A checkpointed forward has the gradients of the same forward without checkpoints."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import product

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fast_transformers import accelerate, use_backend
from fast_transformers._accelerate.routes import first_pass
from fast_transformers._accelerate.routes.first_pass import FirstPass

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
# R is a reentrant checkpoint, N is not, and S hooks the saved tensors. The outermost comes first.
NESTS = ["R", "N", "RR", "RN", "NR", "NN", "SR", "SN", "NS"]
both_kinds = pytest.mark.parametrize("nest", "RN")


def nested(nest, function):
    for kind in reversed(nest):

        def function(x, kind=kind, inner=function):
            if kind == "S":
                with save_on_cpu():
                    return inner(x)
            return checkpoint(lambda x: inner(x.sin()).sin(), x, use_reentrant=kind == "R")

    return function


def unrolled(nest, function):
    for _ in nest.replace("S", ""):
        function = partial(lambda inner, x: inner(x.sin()).sin(), function)
    return function


def in_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def here(function, *args):
    return function(*args)


class Attends(nn.Module):
    def __init__(self, dropout=0.3):
        super().__init__()
        self.dropout = dropout

    def forward(self, x):
        return scaled_dot_product_attention(x, x, x, dropout_p=self.dropout)


def history(wrap, steps, order, dropout=0.3, run=here, reseeds=False):
    """The gradients of several forwards, each accelerated or not, and differentiated at the end."""
    model, totals, found = Attends(dropout), [], {}
    torch.manual_seed(0)
    inputs = [torch.randn(1, 2, 6, 8, requires_grad=True) for _ in steps]
    with ExitStack() as handle:
        for x, is_on in zip(inputs, steps, strict=True):
            handle.close()
            if is_on:
                handle.enter_context(accelerate(model))
            if reseeds:
                torch.manual_seed(1)
            totals.append(run(wrap(model), x).square().sum())
        for turn, index in enumerate(order):
            totals[index].backward(retain_graph=index in order[turn + 1 :])
            found[turn], inputs[index].grad = inputs[index].grad, None
    return found, model


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("nest", NESTS)
def test_handles_come_and_go_between_forwards_and_backwards(nest, dropout, ran):
    draw = random.Random(nest)
    for steps in product([False, True], repeat=3):
        order, reseeds = draw.sample([0, 1, 2, 0, 1, 2], 6), draw.random() < 0.5
        run = partial(history, steps=steps, order=order, dropout=dropout, reseeds=reseeds)
        (expected, _), (found, model) = run(partial(unrolled, nest)), run(partial(nested, nest))
        assert_close(found, expected, atol=1e-4, rtol=1e-4)
        if "forward" in vars(model):
            gc.collect()
        assert "forward" not in vars(model)
    assert ran["softmax"]


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("nest", NESTS)
def test_forwards_in_threads_whose_node_numbers_coincide(nest):
    for steps in product([False, True], repeat=3):
        run = partial(history, steps=steps, order=[1, 0, 2, 0], run=in_new_thread)
        expected, found = run(partial(unrolled, nest))[0], run(partial(nested, nest))[0]
        assert_close(found, expected, atol=1e-4, rtol=1e-4)


@both_kinds
def test_threads_that_train_at_once_each_on_its_back_end(nest):
    model, x = Attends(0.0), torch.randn(1, 2, 6, 8)

    def gradient(backend):
        given = x.clone().requires_grad_()
        with use_backend(backend) if backend else nullcontext():
            y = nested(nest, model)(given)
        y.sum().backward()
        return given.grad

    expected = gradient(None)
    with accelerate(model), ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(gradient, [None, "native", "portable"] * 6)), [expected] * 18)


@pytest.mark.parametrize("nest", NESTS)
def test_a_back_end_is_requested_for_a_forward_or_within_one(nest, ran):
    model, x = Attends(0.0), torch.randn(1, 2, 6, 8, requires_grad=True)

    def half_requested(x):
        with use_backend("native"):
            x = model(x)
        return model(x)

    def gradient(wrap):
        with use_backend("native"):
            y = wrap(nest, model)(x)
        x.grad = None
        (y + wrap(nest, model)(x) + wrap(nest, half_requested)(x)).sum().backward()
        return x.grad

    expected = gradient(unrolled)
    with accelerate(model):
        assert_close(gradient(nested), expected)
    assert ran["softmax"] >= 4


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("inner", ["R", "N", "NN", "NR", "RN"])
@pytest.mark.parametrize("outer", ["", "R", "N", "RR", "RN", "NR"])
def test_a_method_that_a_module_checkpoints_draws_the_same_dropout(outer, inner, ran):
    """Attention is linear in its values, so y·c must equal v·dv if the masks were the same."""
    q, v = torch.randn(2, 5, 8), torch.randn(2, 5, 8, requires_grad=True)

    def checkpointed(nest, function):
        for kind in reversed(nest):
            function = partial(checkpoint, function, use_reentrant=kind == "R")
        return function

    class Block(nn.Module):
        def attend(self, v):
            return scaled_dot_product_attention(q, q, 2 * v * q, dropout_p=0.5) * q

        def forward(self, v):
            return self.attend(checkpointed(inner, self.attend)(self.attend(v)))

    with accelerate(model := Block()):
        total = (checkpointed(outer, model)(v) * q).sum()
    total.backward()
    assert_close((v * v.grad).sum(), total, atol=1e-3, rtol=1e-4)
    assert ran["softmax"] >= 2


def recalled(nest, settings, run=here, **options):
    """What each forward is told when it is repeated."""
    memory, now, found = FirstPass(), [None], []

    def function(x):
        found.append(memory.same(now[0]))
        return x.sin()

    outputs = []
    for now[0] in settings:
        torch.rand(1)
        x = torch.ones(1, requires_grad=True)
        outputs.append(run(partial(checkpoint, function, use_reentrant=nest == "R", **options), x))
    now[0] = None
    found.clear()
    for y in outputs:
        y.backward()
    return found, memory


@both_kinds
@pytest.mark.parametrize("options", [{"preserve_rng_state": False}, {"run": in_new_thread}])
def test_either_the_node_numbers_or_the_random_state_is_enough(nest, options):
    assert recalled(nest, "abcd", **options)[0] == list("abcd")


@both_kinds
def test_what_is_remembered_is_bounded(nest, monkeypatch):
    monkeypatch.setattr(first_pass, "LIMIT", 8)
    found, memory = recalled(nest, "a" * 20 + "bc")
    assert found == list("a" * 20 + "bc") and len(memory.awaited()) <= 9


@pytest.mark.usefixtures("any_size")
def test_a_hook_on_a_gradient_repeats_nothing(ran):
    model, x = Attends(), torch.randn(1, 2, 6, 8, requires_grad=True)
    (y := x.sin()).register_hook(model)
    with accelerate(model):
        y.sum().backward()
    assert ran["softmax"] == 1
