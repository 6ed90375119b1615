"""make_mirror, to_recurrent, and prefill for classes that only know how to step."""

import copy
import pickle

import pytest
import torch
from model_helpers import WIDTH, encoder, steps
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from fast_transformers.builders import RecurrentEncoderBuilder
from fast_transformers.feature_maps import Favor
from fast_transformers.masking import LengthMask
from fast_transformers.recurrent.attention import RecurrentLinearAttention
from fast_transformers.recurrent.transformers import RecurrentTransformerEncoder
from fast_transformers.transformers import TransformerEncoder
from fast_transformers.utils import make_mirror, to_recurrent

FAVOR = Favor.factory(n_dims=8, deterministic_eval=True)


def mirrored(model):
    twin = encoder("causal-linear", RecurrentEncoderBuilder, feature_map=FAVOR)
    assert make_mirror(model, twin) is None
    return twin


@pytest.mark.parametrize("make_twin", [mirrored, to_recurrent])
def test_a_twin_follows_training_redraws_and_casts(make_twin):
    model, x = encoder("causal-linear", feature_map=FAVOR), torch.randn(2, 4, WIDTH)
    twin = make_twin(model)
    assert list(twin.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(twin.parameters(), model.parameters(), strict=True))
    assert_close(steps(twin, x)[0], model(x))
    model.train()(x)[..., 0].mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.eval().double()
    assert_close(steps(twin, x.double())[0], model(x.double()))


@pytest.mark.parametrize("make_twin", [mirrored, to_recurrent])
def test_a_layer_used_twice(make_twin):
    model, x = encoder("causal-linear", feature_map=FAVOR), torch.randn(2, 4, WIDTH)
    model.layers[1] = model.layers[0]
    assert_close(steps(make_twin(model), x)[0], model(x))


def test_make_mirror_names_a_missing_module():
    with pytest.raises(AttributeError, match=r"layers\.1"):
        make_mirror(encoder(), encoder(n_layers=1))


def test_to_recurrent_leaves_the_model_and_the_random_state_alone():
    model = encoder().train()
    random_state = torch.get_rng_state()
    twin = to_recurrent(model).eval()
    assert type(twin) is RecurrentTransformerEncoder and type(model) is TransformerEncoder
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert twin(torch.randn(2, WIDTH))[0].shape == (2, WIDTH)


def test_to_recurrent_keeps_a_swapped_linear():
    model, x = encoder("delta"), torch.randn(2, 4, WIDTH)
    model.layers[0].linear1 = nn.Sequential(model.layers[0].linear1, nn.Tanh())
    assert_close(steps(to_recurrent(model), x)[0], model(x))


@pytest.mark.parametrize("name", ["linear", "conditional-full:causal-linear"])
def test_to_recurrent_refuses_what_has_no_twin(name):
    with pytest.raises(TypeError, match=r"layers\.0\.attention\.inner_attention.*make_mirror"):
        to_recurrent(encoder(name))


def test_prefill_honours_an_overridden_step():
    class Doubled(RecurrentLinearAttention):
        def forward(self, query, key, value, state=None, memory=None):
            return super().forward(query, key, 2 * value, state)

    model, x = encoder("linear", RecurrentEncoderBuilder), torch.randn(2, 4, WIDTH)
    model.layers[0].attention.inner_attention = Doubled(6)
    assert_close(model.prefill(x), steps(model, x))
    with pytest.raises(ValueError, match="Doubled has no prefill"):
        model.prefill(x, length_mask=LengthMask([4, 2]))


def wrap_linear(model):
    model.layers[0].linear1 = nn.Sequential(model.layers[0].linear1, nn.Dropout(), nn.Tanh()).eval()


LATER_CHANGES = {
    "adapter": wrap_linear,
    "parametrization": lambda model: parametrizations.orthogonal(model.layers[1].linear2),
    "hook": lambda model: model.layers[0].norm1.register_forward_hook(lambda _, x, y: -y),
    "forward": lambda model: setattr(model.layers[0].norm2, "forward", torch.tanh),
    "class": lambda model: setattr(model.layers[0].norm2, "__class__", nn.Tanh),
    "option": lambda model: setattr(model.layers[0], "norm_first", True),
    "attention": lambda model: setattr(
        model.layers[0], "attention", encoder("delta").layers[0].attention
    ),
    "one more layer": lambda model: model.layers.insert(0, encoder("retention").layers[0]),
    "one layer fewer": lambda model: model.layers.pop(0),
    "final norm": lambda model: setattr(model, "norm", nn.Tanh()),
}


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("change", LATER_CHANGES)
def test_a_twin_follows_later_changes(change, gradients):
    model, x = encoder("causal-linear"), torch.randn(2, 4, WIDTH)
    twin = to_recurrent(model)
    with torch.set_grad_enabled(gradients):
        before = steps(twin, x)[0]
        LATER_CHANGES[change](model)
        assert not torch.allclose(model(x), before, atol=1e-3)
        assert_close(steps(twin, x)[0], model(x))
        assert_close(twin.prefill(x)[0], model(x))


def test_a_twin_keeps_its_own_changes_and_mode():
    model, x = encoder("causal-linear"), torch.randn(2, 4, WIDTH)
    twin = to_recurrent(model)
    twin.norm = own = nn.Tanh()
    wrap_linear(model)
    model.train()
    steps(twin, x)
    assert twin.norm is own and type(model.norm) is nn.LayerNorm
    assert not any(module.training for module in twin.layers.modules())


def test_a_twin_refuses_a_later_change_that_cannot_step():
    model, x = encoder("causal-linear"), torch.randn(2, WIDTH)
    twin = to_recurrent(model)
    stock, model.layers[1] = model.layers[1], encoder("linear").layers[0]
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"layers\.1\.attention\.inner_attention"):
            twin(x)
    model.layers[1] = stock
    assert_close(twin(x)[0], model(x[:, None])[:, 0])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_twin_stands_alone(clone):
    model, x = encoder("causal-linear"), torch.randn(2, 4, WIDTH)
    expected = model(x)
    alone = clone(to_recurrent(model))
    wrap_linear(model)
    assert_close(steps(alone, x)[0], expected)
