"""Activation checkpointing changes no gradient, and none of a module's later draws."""

import copy
from functools import partial

import pytest
import torch
from model_helpers import WIDTH, encoder
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fast_transformers.attention import LinearAttention
from fast_transformers.attention_registry import AttentionRegistry
from fast_transformers.feature_maps import Favor, RandomFourierFeatures, _history
from fast_transformers.utils import to_recurrent

aten = torch.ops.aten
MATMULS = (aten.mm.default, aten.bmm.default, aten.addmm.default)


def selective(saves):
    policy = lambda context, op, *args, **keywords: saves(op)  # noqa: E731
    contexts = partial(create_selective_checkpoint_contexts, policy)
    return partial(checkpoint, use_reentrant=False, context_fn=contexts)


def plainly(function, *args):
    return function(*args)


def nested(outer, inner):
    return lambda function, *args: outer(partial(inner, function), *args)


REENTRANT, HOOKED = (partial(checkpoint, use_reentrant=kind) for kind in (True, False))
WHOLE = {"reentrant": REENTRANT, "non-reentrant": HOOKED}
WAYS = {
    **WHOLE,
    "saving matmuls": selective(lambda op: op in MATMULS),
    "saving ours": selective(lambda op: op.namespace == "fast_transformers"),
    "saving everything": selective(lambda op: True),
}
NESTED = {"nested": nested(HOOKED, HOOKED), "nested reentrant": nested(REENTRANT, REENTRANT)}
FEATURES = [{}, {"redraw": 2}, {"redraw": 3}, {"seed": 1}, {"seed": 1, "redraw": 3}]
TYPES = [
    name.replace("conditional-full", "conditional-full:linear") for name in AttentionRegistry.keys
]


def each(ways):
    return pytest.mark.parametrize("way", ways.values(), ids=ways)


def results(model, way, order=(1, 2, 0), uses=1, steps=2):
    """Gradients and buffers over steps of several forwards, whose backwards come in `order`."""
    model, found = copy.deepcopy(model), []
    torch.manual_seed(1)
    x = torch.randn(2, 9, WIDTH, requires_grad=True)

    def region(x):
        for _ in range(uses):
            x = model(x)
        return x * torch.rand_like(x)

    for _ in range(steps):
        losses = [way(region, x).sin().sum() for _ in order]
        for index in order:
            losses[index].backward()
            found.append(x.grad.clone())
        found += [buffer.clone() for buffer in model.buffers()]
    return found, [weight.grad for weight in model.parameters()], torch.rand(3)


def with_features(kind="linear", dropout=0.0, **options):
    return encoder(kind, n_layers=1, dropout=dropout, feature_map=Favor.factory(**options)).train()


@each(WAYS)
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.filterwarnings("ignore:.*not strictly causal")
@pytest.mark.sampled(3)
def test_every_type(kind, way, backend):
    sizes = {"clusters": 3, "topk": 4, "chunk_size": 4, "bits": 6, "iterations": 2, "rounds": 2}
    sizes |= {"n_layers": 1, "query_dimensions": 4, "length_limit": 4}
    model = encoder(kind, dropout=0.0, attention_dropout=0.3, **sizes).train()
    how = {"order": (0, 1), "steps": 1}
    assert_close(results(model, way, **how), results(model, plainly, **how), atol=1e-4, rtol=1e-4)


@each(WAYS | NESTED)
@pytest.mark.parametrize("options", FEATURES, ids=str)
@pytest.mark.parametrize("uses", [pytest.param(1, marks=pytest.mark.sweep), 2])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_random_features(options, way, uses):
    model = with_features(**options)
    assert_close(results(model, way, uses=uses), results(model, plainly, uses=uses))


@each(WAYS)
def test_the_one_draw_of_deterministic_eval(way):
    model = with_features("causal-linear", deterministic_eval=True).eval()
    assert_close(results(model, way), results(model, plainly))


@each(WHOLE)
@pytest.mark.parametrize("options", FEATURES, ids=str)
def test_a_retained_graph_outlives_later_steps(options, way):
    model, x = with_features(dropout=0.2, **options), torch.randn(1, 5, WIDTH, requires_grad=True)
    loss = way(model, x).sin().sum()
    loss.backward(retain_graph=True)
    first = x.grad.clone()
    for _ in range(4):
        way(model, x).sum().backward()
    x.grad = None
    loss.backward()
    assert_close(x.grad, first)


@each(WHOLE)
def test_a_subclass_reads_the_earlier_omega(way):
    class Squares(RandomFourierFeatures):
        def forward(self, x):
            return (x @ self.omega).square()

    model = encoder("linear", n_layers=1, feature_map=Squares.factory(redraw=3))
    assert_close(results(model, way), results(model, plainly))


@each(WHOLE)
@pytest.mark.parametrize("options", FEATURES[1:], ids=str)
def test_a_seed_may_come_again_after_the_backward(options, way):
    def reseeded(way):
        return lambda function, x: (torch.manual_seed(5), way(function, x))[1]

    model, how = with_features(**options), {"order": (0,), "steps": 5}
    assert_close(results(model, reseeded(way), **how), results(model, reseeded(plainly), **how))
    with pytest.raises(RuntimeError, match="do not repeat a seed"):
        results(model, reseeded(way), order=(0, 1, 2, 3))


@each(WHOLE)
def test_without_the_random_state_it_is_right_or_raises(way):
    way = partial(way, preserve_rng_state=False)

    def gradients(way, forwards, **options):
        attention, x = LinearAttention(4, Favor.factory(**options)), torch.linspace(-1, 1, 20)
        x = x.view(1, 5, 1, 4).requires_grad_()
        for _ in range(4):
            sum(way(attention, x, x, x).sin().sum() for _ in range(forwards)).backward()
        return x.grad

    for forwards in 1, 2:
        options = {"seed": 1, "redraw": forwards}
        assert_close(gradients(way, forwards, **options), gradients(plainly, forwards, **options))
    for forwards, options in (1, {}), (2, {"seed": 1}), (2, {"redraw": 3}):
        with pytest.raises(RuntimeError, match="preserve_rng_state=True"):
            gradients(way, forwards, **options)


@each(WHOLE)
def test_recurrent_steps_are_right_also_after_another_sequence_starts(way):
    model, x = with_features("causal-linear"), torch.randn(3, 1, WIDTH, requires_grad=True)
    twin = to_recurrent(model)

    def step(token, *state):
        y, (state,) = twin(token, [list(state)] if state else None)
        return y, *state

    def loss(way):
        state = []
        for token in x:
            y, *state = way(step, token, *state)
        return y.sin().sum()

    gradients = []
    for one in way, plainly:
        torch.manual_seed(1)
        x.grad = None
        loss(one).backward()
        gradients.append(x.grad)
    assert_close(*gradients)
    for one in way, plainly:
        torch.manual_seed(1)
        x.grad = None
        (loss(one) + loss(one)).backward()
        gradients.append(x.grad)
    assert_close(*gradients[2:])


@each(WHOLE)
def test_the_history_is_bounded(way, monkeypatch):
    monkeypatch.setattr(_history, "LIMIT", 4)
    attention = LinearAttention(4, Favor.factory(seed=0, redraw=4))
    x = torch.randn(1, 5, 1, 4, requires_grad=True)
    losses = [way(attention, x, x, x).sum() for _ in range(8)]
    losses[4].backward()
    for forgotten in losses[:4]:
        with pytest.raises(RuntimeError, match="random features are unknown"):
            forgotten.backward()


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"redraw": 3}], ids=str)
@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.sampled(2)
@pytest.mark.slow
def test_with_a_compiler(options, inside):
    def compiled(function, x):
        if inside:
            return HOOKED(torch.compile(function, backend="eager"), x)
        return torch.compile(lambda x: HOOKED(function, x), backend="eager")(x)

    torch.compiler.reset()
    model, how = with_features(**options), {"order": (0, 1), "steps": 1}
    if inside and "redraw" in options:
        with pytest.raises(RuntimeError, match="Compile around the checkpoint"):
            results(model, compiled, **how)
    else:
        assert_close(results(model, compiled, **how), results(model, plainly, **how))
