import copy
import pickle

import pytest
import torch
from model_helpers import CAUSAL_TYPES, WIDTH, decoder, encoder
from torch import nn
from torch.nn.functional import silu
from torch.testing import assert_close

from fast_transformers.masking import FullMask, LengthMask, TriangularCausalMask
from fast_transformers.recurrent.transformers import RecurrentTransformerEncoderLayer
from fast_transformers.transformers import TransformerEncoderLayer

TORCH_NAMES = {
    "attention": "self_attn",
    "self_attention": "self_attn",
    "cross_attention": "multihead_attn",
}


def torch_layer(cls, ours, norm_first):
    theirs = cls(WIDTH, 4, 8, 0.0, "gelu", batch_first=True, norm_first=norm_first)
    for name, child in ours.named_children():
        if name in TORCH_NAMES:
            target = getattr(theirs, TORCH_NAMES[name])
            linears = child.query_projection, child.key_projection, child.value_projection
            target.in_proj_weight.data = torch.cat([linear.weight for linear in linears])
            target.in_proj_bias.data = torch.cat([linear.bias for linear in linears])
            target.out_proj = child.out_projection
        elif name != "dropout":
            nn.init.normal_(child.weight)
            setattr(theirs, name, child)
    return theirs


@pytest.mark.parametrize("norm_first", [False, True])
def test_layers_equal_those_of_torch(norm_first):
    options = {"query_dimensions": 4, "activation": "gelu", "norm_first": norm_first}
    x, memory, lengths = torch.randn(2, 5, WIDTH), torch.randn(2, 3, WIDTH), LengthMask([3, 1])
    ours = encoder(**options).layers[0]
    theirs = torch_layer(nn.TransformerEncoderLayer, ours, norm_first)
    assert_close(ours(x), theirs(x))
    ours = decoder(**options).layers[0]
    theirs = torch_layer(nn.TransformerDecoderLayer, ours, norm_first)
    assert_close(
        ours(x, memory, memory_length_mask=lengths),
        theirs(x, memory, memory_key_padding_mask=~lengths.bool_matrix),
    )


def test_swiglu_and_rms_norm():
    model = encoder(n_layers=1, activation="swiglu", normalization="rms")
    layer, x = model.layers[0], torch.randn(2, 3, WIDTH)

    def rms(y):
        return y / y.square().mean(-1, keepdim=True).sqrt()

    y = rms(x + layer.attention(x, x, x))
    gate, value = layer.linear1(y).split(8, -1)
    assert_close(model(x), rms(y + layer.linear2(silu(gate) * value)))


def test_state_dict_order():
    linears = [f"{name}_projection" for name in ("query", "key", "value", "out")]
    children = [f"{side}_attention.{name}" for side in ("self", "cross") for name in linears]
    children += ["linear1", "linear2", "norm1", "norm2", "norm3"]
    modules = [*(f"layers.0.{child}" for child in children), "norm"]
    expected = [f"{module}.{part}" for module in modules for part in ("weight", "bias")]
    assert list(decoder(n_layers=1).state_dict()) == expected


@pytest.mark.parametrize("cls", [TransformerEncoderLayer, RecurrentTransformerEncoderLayer])
def test_activation_names_a_function_of_torch(cls):
    assert cls(None, 4, activation="silu").activation is silu
    assert cls(None, 4).linear1.out_features == 16
    with pytest.raises(AttributeError, match="Did you mean 'relu'"):
        cls(None, 4, activation="rleu")


def test_only_a_missing_mask_means_causal():
    model, x = encoder("causal-linear"), torch.randn(2, 4, WIDTH)
    assert_close(model(x), model(x, TriangularCausalMask(4)))
    with pytest.raises(RuntimeError, match="lower triangular"):
        model(x, FullMask(4))
    with pytest.raises(RuntimeError, match="lower triangular"):
        decoder("full", "causal-linear")(x, x)


def test_a_hybrid_stack_needs_its_mask():
    x = torch.randn(2, 4, WIDTH)
    with pytest.raises(ValueError, match="attn_mask=TriangularCausalMask"):
        encoder(["delta", "full"])(x)
    with pytest.raises(ValueError, match="x_mask=TriangularCausalMask"):
        decoder(["local", "causal-linear"])(x, x)
    causal = encoder(["delta", "retention"])
    assert_close(causal(x), causal(x, TriangularCausalMask(4)))


def test_hooks_see_every_child():
    model, called = encoder(n_layers=1), []
    names = {name for name, _ in model.named_modules()} - {"layers"}
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda *_, name=name: called.append(name))
    model(torch.randn(1, 3, WIDTH))
    assert set(called) == names
    assert called.count("layers.0.dropout") == 3


def test_a_linear_can_be_swapped():
    model, x = encoder(), torch.randn(2, 3, WIDTH)
    reference = copy.deepcopy(model)
    for path in ("linear1", "attention.key_projection"):
        linear = model.layers[0].get_submodule(path)
        negate = nn.Linear(linear.out_features, linear.out_features, bias=False)
        negate.weight.data = -torch.eye(linear.out_features)
        model.layers[0].set_submodule(path, nn.Sequential(linear, negate))
        for parameter in reference.layers[0].get_submodule(path).parameters():
            parameter.data.neg_()
    assert_close(model(x), reference(x))


def test_dropout_acts_in_training_only():
    model, x = encoder(attention_dropout=0), torch.randn(2, 3, WIDTH)
    assert torch.equal(model(x), model(x))
    assert not torch.equal(model.train()(x), model(x))


@pytest.mark.parametrize("name", [*CAUSAL_TYPES, "linear"])
def test_models_pickle(name):
    model, x = encoder(name, activation="swiglu"), torch.randn(2, 3, WIDTH)
    assert_close(pickle.loads(pickle.dumps(model))(x), model(x))


@pytest.mark.parametrize("name", [*CAUSAL_TYPES, "linear"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_models_run_in_other_dtypes(name, dtype):
    model, x, lengths = encoder(name, rotary=True), torch.randn(2, 5, WIDTH), LengthMask([5, 2])
    expected = model(x, None, lengths)
    tolerance = {"atol": max(8 * torch.finfo(dtype).eps, 1e-5), "rtol": 0}
    if dtype != torch.float64:
        with torch.autocast("cpu", dtype):
            assert_close(model(x, None, lengths).float(), expected, **tolerance)
    y = model.to(dtype)(x.to(dtype), None, lengths)
    assert y.dtype == dtype
    assert_close(y.float(), expected, **tolerance)
