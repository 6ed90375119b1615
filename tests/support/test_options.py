"""An option of the wrong type is refused when it is set, and one of a harmless type is read."""

import copy
import inspect

import numpy as np
import pytest
import torch
from model_helpers import encoder

from fast_transformers import attention, classic, feature_maps, functional, transformers
from fast_transformers.attention import AttentionLayer, FullAttention
from fast_transformers.builders import AttentionBuilder, TransformerEncoderBuilder
from fast_transformers.feature_maps import Favor
from fast_transformers.recurrent import attention as recurrent_attention
from fast_transformers.recurrent import transformers as recurrent_transformers

NAN = float("nan")
WRONG = {
    bool: ["no", "True", [True, False], [], 2, 0.5, NAN, torch.ones(2)],
    int: [True, np.True_, "8", 2.5, NAN, [8]],
    float: [True, "0.1", NAN, float("inf"), [0.1], torch.tensor(NAN)],
}
PLACES = [
    attention,
    classic,
    feature_maps,
    transformers,
    recurrent_attention,
    recurrent_transformers,
]
CLASSES = {
    cls.__name__: cls
    for place in PLACES
    for cls in vars(place).values()
    if inspect.isclass(cls) and issubclass(cls, torch.nn.Module)
}


@pytest.mark.parametrize("name", CLASSES)
def test_constructors_refuse_wrong_types(name):
    parameters = inspect.signature(CLASSES[name]).parameters.values()
    required = {one.name: 4 for one in parameters if one.default is one.empty}
    for one in parameters:
        kinds = getattr(one.annotation, "__args__", [one.annotation])
        for kind in kinds:
            for value in WRONG.get(kind, []) if inspect.isclass(kind) else []:
                if torch.Tensor in kinds and isinstance(
                    value, torch.Tensor
                ):  # A tensor of slopes is as good as alibi=True.
                    continue
                with pytest.raises(ValueError, match=f"^{one.name} is"):
                    CLASSES[name](**required | {one.name: value})


def test_positional_arguments_and_assignments_are_checked():
    with pytest.raises(ValueError, match=r"attention_dropout is 1\.5"):
        FullAttention(None, 1.5)
    with pytest.raises(ValueError, match="eps"):
        attention.LinearAttention(4, None, -1.0)
    layer = encoder("linear", feature_map=Favor).layers[0]
    for module, name in [
        (layer, "norm_first"),
        (layer.attention, "rotary"),
        (layer.attention, "n_heads"),
        (layer.attention.inner_attention, "eps"),
        (layer.attention.inner_attention.feature_map, "deterministic_eval"),
    ]:
        with pytest.raises(ValueError, match=name):
            setattr(module, name, "no")


def test_harmless_types_are_read():
    for value in 1, np.True_, torch.tensor(True):
        assert AttentionLayer(None, 8, 2, rotary=value).rotary is True
    assert not Favor(4, stabilize=None).stabilize
    assert Favor(np.int64(4), 8.0, seed=-(2**62) - 1).seed == -(2**62) - 1
    layer = encoder("reformer", n_heads="2", rounds=3.0, masked="yes", norm_first=1).layers[0]
    inner = layer.attention.inner_attention
    assert (layer.attention.n_heads, inner.rounds, inner.masked) == (2, 3, True)
    assert layer.norm_first is True and encoder(final_normalization="False").norm is None


def test_a_subclass_keeps_its_own_arguments_and_attributes():
    class Mine(AttentionLayer):
        def __init__(self, rotary: bool = False):
            super().__init__(None, 8, 2)
            self.rotary = rotary

    assert copy.deepcopy(Mine("half")).rotary == "half"


@pytest.mark.parametrize(
    ("names", "values"),
    [
        (["rotary", "norm_first", "aft_legacy"], WRONG[bool]),
        (["final_normalization", "masked", "hash_bias"], ["perhaps", [False], 2, NAN]),
        (["n_layers", "n_heads", "n_kv_heads", "topk", "bits"], [True, False, NAN, [8], "2.5"]),
        (["dropout", "attention_dropout"], [True, NAN, "nan", -0.1, 1.5, [0.1]]),
        (["softmax_temp"], [True, NAN, "inf", [0.1], torch.tensor(NAN)]),
    ],
)
def test_builders_refuse_wrong_types(names, values):
    for name in names:
        for value in values:
            with pytest.raises(ValueError, match=name):
                setattr(TransformerEncoderBuilder(), name, value)
    with pytest.raises(ValueError, match="strict"):
        AttentionBuilder.from_kwargs(strict="no")


def test_a_builder_passes_a_learnt_temperature_on():
    temperature = torch.nn.Parameter(torch.tensor(0.3))
    for layer in encoder(softmax_temp=temperature).layers:
        assert layer.attention.inner_attention.softmax_temp is temperature


@pytest.mark.parametrize("kind", [Favor, feature_maps.RandomFourierFeatures])
def test_random_features_learn_their_temperature(kind):
    feature_map, x = kind(4, softmax_temp=0.3).double(), torch.randn(3, 4).double()
    feature_map.new_feature_map("cpu")

    def features(temperature):
        feature_map.softmax_temp = temperature
        return feature_map(x)

    assert torch.autograd.gradcheck(features, torch.tensor(0.3).double().requires_grad_())


@pytest.mark.parametrize("name", functional.__all__)
def test_functions_refuse_wrong_flags(name):
    function, x = getattr(functional, name), torch.rand(1, 3, 1, 2)
    tensors = (x, x, x, x[..., 0]) if name == "delta_attention" else (x, x, x)
    flags = [
        p.name for p in inspect.signature(function).parameters.values() if p.annotation is bool
    ]
    assert flags
    for flag in flags:
        function(*tensors, **{flag: np.True_})
        for value in WRONG[bool]:
            with pytest.raises(ValueError, match=f"^{flag} is"):
                function(*tensors, **{flag: value})
