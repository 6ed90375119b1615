"""A stock recurrent layer's step is one native call, which gives what its modules would."""

import copy

import pytest
import torch
from torch import nn

from fast_transformers import use_backend
from fast_transformers.backends.native import _library
from fast_transformers.builders import RecurrentEncoderBuilder
from fast_transformers.events import AttentionEvent, EventDispatcher

each_build = pytest.mark.parametrize("kernels", _library.supported_builds(), indirect=True)
each_type = pytest.mark.parametrize("kind", ["linear", "full"])


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def ran(monkeypatch):
    """The names of the kernels called."""
    names, run = [], _library.Build.run

    def record(build, kernel, *arguments):
        names.append(kernel)
        run(build, kernel, *arguments)

    monkeypatch.setattr(_library.Build, "run", record)
    return names


def make_layer(kind, heads=2, key=8, value=8, width=16, hidden=24, **options):
    builder = RecurrentEncoderBuilder.from_kwargs(
        attention_type=kind,
        n_layers=1,
        n_heads=heads,
        query_dimensions=key,
        value_dimensions=value,
        model_dimensions=width,
        feed_forward_dimensions=hidden,
        **options,
    )
    layer = builder.get().eval().layers[0]
    for norm, eps in (layer.norm1, 0.01), (layer.norm2, 0.1):
        norm.weight.normal_(), norm.bias.normal_()
        norm.eps = eps
    layer.attention.inner_attention.eps = 0.5
    return layer


def steps(layer, tokens, state=None):
    outputs = []
    for token in tokens:
        y, state = layer(token, state)
        outputs.append(y)
    return torch.stack(outputs), *state


def assert_agrees_with_float64(layer, tokens):
    with use_backend("portable"):
        expected = steps(copy.deepcopy(layer).double(), tokens.double())
    got = steps(layer, tokens)
    torch.testing.assert_close(
        got, expected, rtol=1e-5, atol=1e-5, check_dtype=False, equal_nan=True
    )


@each_build
@each_type
@pytest.mark.parametrize("options", [{}, {"activation": "gelu", "softmax_temp": 0.7}])
@pytest.mark.parametrize(
    ("batch", "sizes"),
    [(1, (1, 1, 1, 1, 1)), (7, (3, 25, 5, 33, 130)), (32, (4, 32, 32, 128, 256))],
)
def test_steps(kernels, ran, kind, options, batch, sizes):
    tokens = torch.randn(20, batch, 2 * sizes[3])[..., ::2]
    tokens[15, 0, 0] = torch.nan
    assert_agrees_with_float64(make_layer(kind, *sizes, **options), tokens)
    assert ran[-19:] == 19 * ["encoder_step"]


@each_type
def test_a_state_may_branch_and_have_any_strides(ran, kind):
    layer, tokens = make_layer(kind), torch.randn(9, 2, 16)
    _, *state = steps(layer, tokens[:3])
    first = steps(layer, tokens[3:6], state)
    kept = copy.deepcopy(first)
    steps(layer, tokens[6:], state)
    torch.testing.assert_close(first, kept, rtol=0, atol=0)
    torch.testing.assert_close(
        steps(layer, tokens[3:6], [x.mT.contiguous().mT for x in state]), kept
    )
    assert ran[-11:] == 11 * ["encoder_step"]


@each_type
def test_a_hook_on_any_module_runs(kind):
    layer, tokens, seen = make_layer(kind), torch.randn(3, 2, 16), []
    for name, module in layer.named_modules():
        with module.register_forward_hook(lambda *_: seen.append(1)):
            steps(layer, tokens)
        assert len(seen) >= len(tokens), name
        seen.clear()


def transpose(linear):
    linear.weight.data = linear.weight.data.T


CHANGES = {
    "pre-norm": lambda layer: setattr(layer, "norm_first", True),
    "rotary": lambda layer: setattr(layer.attention, "rotary", True),
    "activation": lambda layer: setattr(layer, "activation", torch.tanh),
    "dropout": lambda layer: setattr(layer.dropout.train(), "p", 1.0),
    "other norm": lambda layer: setattr(layer, "norm2", nn.RMSNorm(16, eps=1e-3)),
    "no bias": lambda layer: setattr(layer.linear1, "bias", None),
    "transposed weight": lambda layer: transpose(layer.attention.key_projection),
}


@each_type
@pytest.mark.parametrize("change", CHANGES)
def test_another_layer_runs_its_modules(ran, kind, change):
    layer = make_layer(kind)
    CHANGES[change](layer)
    assert_agrees_with_float64(layer, torch.randn(3, 2, 16))
    assert "encoder_step" not in ran


def test_listeners_and_autograd_see_each_step():
    layer, tokens, events = make_layer("full"), torch.randn(3, 2, 16), []
    with torch.enable_grad():
        assert layer(tokens[0], steps(layer, tokens)[1:])[0].requires_grad
    layer.attention.inner_attention.event_dispatcher = dispatcher = EventDispatcher()
    dispatcher.listen(AttentionEvent, events.append)
    steps(layer, tokens)
    assert len(events) == 3


@each_type
def test_a_wrong_shape_anywhere_never_reaches_the_kernel(ran, kind):
    layer, x = make_layer(kind), torch.randn(2, 16)
    _, state = layer(x)
    for tensor in x, *state, *layer.parameters():
        whole = tensor.data
        for axis in range(whole.dim()):
            tensor.data = whole.repeat_interleave(3, axis)
            with pytest.raises((ValueError, RuntimeError)):
                layer(x, state)
        tensor.data = whole
    assert "encoder_step" not in ran
