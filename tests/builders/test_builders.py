import copy
import pickle
from argparse import Namespace

import pytest
import torch
from model_helpers import TINY, WIDTH, decoder, encoder

from fast_transformers import builders
from fast_transformers.attention import DeltaAttention, FullAttention, LinearAttention
from fast_transformers.builders import (
    AttentionBuilder,
    RecurrentAttentionBuilder,
    TransformerDecoderBuilder,
    TransformerEncoderBuilder,
)
from fast_transformers.feature_maps import Favor

ALL_BUILDERS = [getattr(builders, name) for name in builders.__all__]


def test_defaults():
    builder = TransformerDecoderBuilder.from_kwargs(cross_n_heads=2)
    assert (builder.n_layers, builder.n_heads, builder.model_dimensions) == (4, 4, 256)
    assert (builder.cross_query_dimensions, builder.cross_model_dimensions) == (64, 128)
    assert (builder.feed_forward_dimensions, builder.dropout) == (1024, 0.1)
    model = TransformerEncoderBuilder.from_kwargs(attention_type="linear", n_layers=1).get()
    assert model.layers[0].attention.inner_attention.feature_map.query_dims == 64
    assert encoder(final_normalization=False).norm is None


@pytest.mark.parametrize("cls", ALL_BUILDERS)
def test_unknown_names(cls):
    with pytest.raises(ValueError, match="Did you mean 'attention_dropout'"):
        cls.from_kwargs(atention_dropout=0)
    with pytest.raises(AttributeError, match="Did you mean 'softmax_temp'"):
        cls().softmax_tmp = 1
    for name in ("get", "_values", "eps"):
        with pytest.raises(ValueError, match="no option"):
            cls.from_dictionary({name: 3})
    assert callable(cls.from_kwargs(get=3, strict=False).get)
    assert callable(cls.from_namespace(Namespace(get=3, lr=0.1)).get)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("n_heads", 0, "n_heads"),
        ("n_layers", 2.9, "n_layers"),
        ("dropout", 1.5, "dropout"),
        ("activation", "glu", "Did you mean 'gelu'"),
        ("normalization", "batch", "layer, rms"),
        ("attention_type", "casual-linear", "Did you mean 'causal-linear'"),
        ("attention_type", ["full", "dleta"], "Did you mean 'delta'"),
        ("attention_type", [], "must be a name"),
        ("attention_type", "full,linear", "list"),
        ("local_context", 2.9, "local_context"),
        ("feature_map", 3, "feature_map"),
    ],
)
def test_a_bad_value_is_refused_when_set(name, value, message):
    with pytest.raises(ValueError, match=message):
        setattr(TransformerEncoderBuilder(), name, value)


def test_sizes_left_as_none_are_checked_by_get():
    absent = {"n_heads": None, "model_dimensions": None, "local_context": None}
    builder = TransformerEncoderBuilder.from_namespace(Namespace(**{**TINY, **absent}))
    assert builder.n_heads is builder.model_dimensions is builder.attention.local_context is None
    with pytest.raises(ValueError, match="n_heads is None"):
        builder.get()
    builder.n_heads = 2
    assert builder.get().norm.normalized_shape == (8,)


def test_options_that_only_get_can_check():
    with pytest.raises(ValueError, match="'linear': query_dimensions is required"):
        AttentionBuilder().get("linear")
    with pytest.raises(ValueError, match="local_context is 0"):
        encoder("local", local_context=0)
    for elementwise in (lambda x: torch.nn.functional.elu(x) + 1, lambda x: x + 1):
        with pytest.raises(ValueError, match=r"ActivationFunctionFeatureMap.factory\(fn\)"):
            encoder("linear", feature_map=elementwise)


def test_attention_options_live_in_the_attention_builders():
    builder = TransformerDecoderBuilder.from_kwargs(**TINY, softmax_temp="2", dropout=0.3)
    builder.cross_attention.softmax_temp = 3
    assert not hasattr(builder, "softmax_temp") and builder.self_attention.softmax_temp == 2.0
    layer = builder.get().layers[0]
    inner = layer.self_attention.inner_attention, layer.cross_attention.inner_attention
    assert [(one.softmax_temp, one.dropout.p) for one in inner] == [(2.0, 0.1), (3.0, 0.1)]
    assert layer.dropout.p == 0.3


def test_a_list_of_types_repeats_over_the_layers():
    model = encoder(["delta", "delta", "full"], n_layers=4)
    types = [type(layer.attention.inner_attention) for layer in model.layers]
    assert types == [DeltaAttention, DeltaAttention, FullAttention, DeltaAttention]


def test_the_width_of_the_memory_is_explained():
    x = torch.randn(1, 3, 12)
    with pytest.raises(ValueError, match=r"12 wide.*built for 16.*cross_model_dimensions"):
        decoder(model_dimensions=12)(x, x)
    assert decoder(model_dimensions=12, cross_model_dimensions=12)(x, x).shape == x.shape


@pytest.mark.parametrize("order", [1, -1])
def test_a_cross_feature_map_has_the_cross_size(order):
    options = [*TINY.items(), ("cross_query_dimensions", 10), ("feature_map", Favor)][::order]
    builder = TransformerDecoderBuilder.from_dictionary(dict(options))
    builder.self_attention_type = builder.cross_attention_type = "linear"
    model, x = builder.get(), torch.randn(1, 3, WIDTH)
    assert [omega.shape[0] for omega in model.layers[0].buffers()] == [6, 10]
    assert model(x, x).isfinite().all()


def test_composition(registry):
    builder = AttentionBuilder.from_kwargs(query_dimensions=4, length_limit=9)
    nested = builder.get("conditional-full:conditional-full:linear")
    assert type(nested.other_attention.other_attention) is LinearAttention
    assert nested.length_limit == 9
    registry.register("pair", lambda a, b: (type(a), type(b)), [])
    assert builder.get("pair:full,linear") == (FullAttention, LinearAttention)
    for wrong_arity in ("conditional-full", "full:linear", "pair:full"):
        with pytest.raises(TypeError, match="conditional-full:linear"):
            builder.get(wrong_arity)
    for malformed in ("full,linear", "conditional-full:", "nothing"):
        assert builder.validate_attention_type(malformed) is False
        with pytest.raises(ValueError):
            builder.get(malformed)


def test_conditional_full_passes_the_input_on_to_gates():
    x = torch.randn(1, 4, WIDTH)
    wrapped = encoder("conditional-full:delta", length_limit=3, n_kv_heads=2)
    plain = encoder("delta", n_kv_heads=2)
    weights = wrapped.state_dict().items()
    plain.load_state_dict({name.replace("other_attention.", ""): w for name, w in weights})
    torch.testing.assert_close(wrapped(x), plain(x))


def test_recurrent_linear_and_causal_linear_are_one_class():
    builder = RecurrentAttentionBuilder.from_kwargs(query_dimensions=4)
    assert type(builder.get("linear")) is type(builder.get("causal-linear"))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_builders_can_be_copied(duplicate):
    builder = TransformerEncoderBuilder.from_kwargs(**TINY, attention_type="local", local_context=3)
    other = duplicate(builder)
    other.local_context = 5
    inner = [one.get().layers[0].attention.inner_attention for one in (builder, other)]
    assert [one.local_context for one in inner] == [3, 5]


@pytest.mark.parametrize(
    "name", sorted({*AttentionBuilder().available_attentions} - {"conditional-full"})
)
@pytest.mark.filterwarnings("ignore:.*not strictly causal")
def test_the_layer_options_serve_every_type(name):
    options = {"rotary": True, "n_kv_heads": 2, "norm_first": True, "normalization": "rms"}
    model = encoder(name, query_dimensions=4, clusters=2, activation="swiglu", **options)
    x = torch.randn(2, 5, WIDTH, requires_grad=True)
    model(x)[..., 0].sum().backward()
    assert model.layers[0].attention.key_projection.out_features == 8
    assert x.grad.isfinite().all() and x.grad.any()
