"""torch's own tools see the operators as they see torch's."""

from functools import partial

import pytest
import torch
from model_helpers import WIDTH, encoder
from torch.autograd.functional import jacobian
from torch.profiler import profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fast_transformers.attention import ExactTopKAttention
from fast_transformers.causal_product import causal_dot_product
from fast_transformers.functional import delta_attention, linear_attention, softmax_attention
from fast_transformers.local_product import local_dot_product, local_weighted_average
from fast_transformers.sparse_product import sparse_dot_product, sparse_weighted_average
from fast_transformers.utils import to_recurrent

ATTENTIONS = {
    "softmax": partial(softmax_attention, causal=True),
    "top keys": ExactTopKAttention(3).eval(),
    "linear": linear_attention,
    "decayed": lambda q, k, v: linear_attention(q, k, v, causal=True, log_decay=-k.square()),
    "delta": lambda q, k, v: delta_attention(q, k, v, k[..., 0].sigmoid(), normalize_qk=True),
    "state": lambda q, k, v: linear_attention(q, k, v, return_state=True)[1][0],
}
TOP = torch.tensor([0, 1]).expand(1, 6, 2, 2)
PRODUCTS = {
    "causal product": causal_dot_product,
    "local product": lambda q, k, v: local_weighted_average(
        local_dot_product(q, k, torch.zeros(2, 2), torch.tensor([2]), 3).softmax(3), v
    ),
    "sparse product": lambda q, k, v: sparse_weighted_average(
        sparse_dot_product(q, k, TOP), v, TOP
    ),
}
ALL = ATTENTIONS | PRODUCTS


def inputs(length=6):
    return tuple(torch.randn(1, length, 2, 4, requires_grad=True) for _ in range(3))


@pytest.mark.parametrize("name", ALL)
def test_vectorised_jacobians(backend, name):
    qkv = inputs()
    assert_close(jacobian(ALL[name], qkv, vectorize=True), jacobian(ALL[name], qkv))


@pytest.mark.parametrize("name", ATTENTIONS)
def test_a_backward_pass_under_vmap(name):
    qkv = inputs()
    y = ALL[name](*qkv)
    cotangents = torch.randn(3, *y.shape)
    pull = partial(torch.autograd.grad, y, qkv[1], retain_graph=True)
    assert_close(torch.vmap(pull)(cotangents)[0], torch.stack([pull(x)[0] for x in cotangents]))


@pytest.mark.parametrize("run", [lambda f, *x: f(*x), partial(checkpoint, use_reentrant=False)])
@pytest.mark.parametrize("name", ALL)
def test_an_output_may_be_changed_in_place(backend, name, run):
    qkv = inputs()
    outputs = run(lambda *x: ALL[name](*x).add_(1).relu_(), *qkv), (ALL[name](*qkv) + 1).relu()
    assert_close(*(torch.autograd.grad(y.square().sum(), qkv[1:]) for y in outputs))


def test_an_input_changed_in_place_is_an_error():
    q, k, v = (x * 1 for x in inputs())
    y = softmax_attention(q, k, v)
    k.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("attend", "forward", "backward"),
    [
        (softmax_attention, 40 * 40 * 32, 40 * 40 * 80),
        (partial(softmax_attention, window=(3, 1)), 40 * 5 * 32, 40 * 5 * 80),
        (linear_attention, 40 * 128, 40 * 256),
        (ALL["delta"], 40 * 192, 40 * 384),
        (ALL["top keys"], 40 * 40 * 16 + 40 * 3 * 32, 40 * 3 * 80),
    ],
)
def test_flops_are_counted(backend, attend, forward, backward):
    qkv = inputs(40)
    for gradients in False, True:
        with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(gradients):
            y = attend(*qkv)
        assert counter.get_total_flops() == forward
    with FlopCounterMode(display=False) as counter:
        y.sum().backward()
    assert counter.get_total_flops() == backward


def test_a_model_counts_the_same_flops_without_gradients():
    model, x, totals = encoder("causal-linear"), torch.randn(2, 9, WIDTH), []
    for gradients in False, True:
        with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(gradients):
            model(x)
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


def profiled_kernels(work):
    with profile() as profiler:
        work()
    names = [event.name.partition("::") for event in profiler.events()]
    return sorted(name for library, _, name in names if library == "fast_transformers")


def test_the_profiler_has_an_event_per_kernel():
    qkv, twin, x = (
        inputs(),
        to_recurrent(encoder("causal-linear", n_layers=1)),
        torch.randn(1, WIDTH),
    )
    names = profiled_kernels(lambda: (ALL["top keys"](*qkv) + ALL["delta"](*qkv)).sum().backward())
    assert names == ["scan", "scan_backward", "softmax", "softmax_backward", "top_keys"]
    with torch.no_grad():
        assert profiled_kernels(lambda: twin.prefill(x[:, None])) == [
            *6 * ["linear"],
            *3 * ["norm"],
            "scan",
        ]
        state = twin(x, twin(x)[1])[1]
        assert profiled_kernels(lambda: twin(x, state)) == ["replay"]
