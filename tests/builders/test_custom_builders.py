"""Users' own attentions, layer classes and builders."""

import pytest
from model_helpers import TINY, WIDTH, encoder

from fast_transformers.attention import AttentionLayer
from fast_transformers.attention_registry import Int
from fast_transformers.builders import AttentionBuilder, TransformerEncoderBuilder
from fast_transformers.builders.base import BaseBuilder
from fast_transformers.builders.transformer_builders import (
    BaseTransformerDecoderBuilder,
    BaseTransformerEncoderBuilder,
)
from fast_transformers.transformers import TransformerEncoderLayer


class Options:
    """Neither a module nor callable."""

    def __init__(self, **options):
        self.options = options


class OptionsWithGates(Options):
    needs_input = True


def inner_options(**options):
    builder = TransformerEncoderBuilder.from_kwargs(attention_type="mine", n_layers=1, **options)
    return builder.get().layers[0].attention.inner_attention.options


def test_a_users_class_gets_only_two_defaults(registry):
    specs = registry._specs
    names = ["n_heads", "query_dimensions", "event_dispatcher"]
    registry.register("mine", Options, [(name, specs[name]) for name in names])
    assert inner_options(n_heads=2) == dict(zip(names, [2, 64, ""], strict=True))
    with pytest.raises(ValueError, match="n_heads is required"):
        inner_options()


def test_a_class_with_gates_gets_its_sizes_unasked(registry):
    registry.register("mine", OptionsWithGates, [("n_heads", Int), ("model_dimensions", Int)])
    assert inner_options() == {"n_heads": 4, "model_dimensions": 256}


class OldAttentionLayer(AttentionLayer):
    def __init__(self, attention, width, heads, /, *, d_keys, d_values, event_dispatcher):
        super().__init__(attention, width, heads, d_keys, d_values, event_dispatcher)


class OldLayer(TransformerEncoderLayer):
    def __init__(self, attention, width, d_ff, dropout, activation, /, *, event_dispatcher):
        super().__init__(attention, width, d_ff, dropout, activation, event_dispatcher)


class OldBuilder(BaseTransformerEncoderBuilder):
    def _get_attention_builder(self):
        return AttentionBuilder()

    def _get_attention_layer_class(self):
        return OldAttentionLayer

    def _get_encoder_layer_class(self):
        return OldLayer


@pytest.mark.parametrize(
    "new", [{"rotary": True}, {"n_kv_heads": 2}, {"norm_first": True}, {"normalization": "rms"}]
)
def test_new_options_reach_a_subclass_only_when_set(new):
    layer = encoder(builder=OldBuilder).layers[0]
    assert type(layer) is OldLayer and type(layer.attention) is OldAttentionLayer
    with pytest.raises(TypeError, match=next(iter(new))):
        encoder(builder=OldBuilder, **new)


def test_decoder_hooks():
    def call(*args, **keywords):
        return args, keywords

    class Builder(BaseTransformerDecoderBuilder):
        _get_self_attention_layer_class = _get_cross_attention_layer_class = lambda self: call
        _get_decoder_layer_class = _get_decoder_class = lambda self: call

    builder = Builder.from_kwargs(**TINY, cross_n_heads=3, event_dispatcher="mine")
    ((layer, _), _norm), keywords = builder.get()
    (own, cross, *rest), layer_keywords = layer
    assert keywords == layer_keywords == {"event_dispatcher": "mine"}
    assert rest == [WIDTH, 8, 0.1, "relu"]
    sizes = {"d_keys": 6, "d_values": 4, "event_dispatcher": "mine"}
    assert (own[0][1:], own[1]) == ((WIDTH, 4), sizes)
    assert (cross[0][1:], cross[1]) == ((WIDTH, 3), {**sizes, "d_model_keys": 12})


def test_a_subclass_can_add_options():
    class Plain(BaseBuilder):
        def __init__(self):
            self.depth = 1

    class Extended(TransformerEncoderBuilder):
        @property
        def depth(self):
            return self._depth

        @depth.setter
        def depth(self, value):
            self._depth = value

    for cls in (Plain, Extended):
        assert cls.from_kwargs(depth=3).depth == 3
        with pytest.raises(ValueError, match="Did you mean 'depth'"):
            cls.from_kwargs(dept=3)
