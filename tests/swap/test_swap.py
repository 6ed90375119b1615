"""A swap keeps what it was not asked to change."""

import pytest
import torch
from models.helpers import PROMPTS, encoder, greedy, small_model
from torch import nn
from torch.testing import assert_close

from fast_transformers import swap_attention
from fast_transformers.attention import GatedFullAttention
from fast_transformers.builders import RecurrentEncoderBuilder, TransformerDecoderBuilder
from fast_transformers.feature_maps import Favor
from fast_transformers.masking import TriangularCausalMask
from fast_transformers.models import LanguageModel
from fast_transformers.utils import to_recurrent

X = torch.randn(2, 12, 16, generator=torch.Generator().manual_seed(1))
TOKENS = torch.tensor(PROMPTS[:1])
SCORES = [{"softmax_temp": 2.0}, {"softcap": 0.3}, {"sinks": True}, {"alibi": True}]


def inner(stack):
    return [layer.attention.inner_attention for layer in stack.layers]


def kinds(stack):
    return [type(x).__name__.removesuffix("Attention") for x in inner(stack)]


def assert_refused(model, message, *arguments, **options):
    def state():
        return [(x, getattr(x, "causal", None)) for x in model.modules()]

    before = state()
    with pytest.raises(ValueError, match=message):
        swap_attention(model, *arguments, **options)
    assert state() == before


def gated_model():
    model = small_model("full")
    for layer in model.encoder.layers:
        layer.attention.inner_attention = GatedFullAttention(16, 16, attention_dropout=0.3).eval()
    return model


@pytest.mark.parametrize("other", ["gated-deltanet", "mamba2", "causal-linear", "local"])
@pytest.mark.parametrize(
    ("name", "options"), [("block-sparse", {}), ("local", {"local_context": 99}), ("gla", {})]
)
def test_recurrent_and_sliding_layers_stay_unless_named(other, name, options):
    model = encoder([other, "full"], causal=True)
    before = inner(model)
    after = inner(swap_attention(model, name, **options))
    assert after[0] is before[0] and after[1] is not before[1]
    assert inner(swap_attention(model, name, [0], **options))[0] is not before[0]


def test_a_swap_that_finds_only_what_it_must_keep_is_refused():
    assert_refused(encoder(["gla", "delta"]), "trained weights", "full")
    for types in "local", ["delta", "local"], "conditional-full:local":
        assert_refused(encoder(types), "sliding window", "block-sparse")
    assert_refused(encoder("local", local_context=[3, 5]), "window", "local", local_context=9)


def test_windows_change_where_that_is_what_was_asked():
    model = swap_attention(encoder("local", local_context=[3, 5]), "local", global_tokens=2)
    assert [(x.local_context, x.global_tokens) for x in inner(model)] == [(3, 2), (5, 2)]
    model = swap_attention(encoder("local", global_tokens=1), "local", local_context=9)
    assert [(x.local_context, x.global_tokens) for x in inner(model)] == [(9, 1), (9, 1)]


def test_one_model_tries_type_after_type(tmp_path):
    model = small_model(["local", "full"])
    before = model(TOKENS)
    for size, first in (2, {"global_tokens": 1}), (3, {}):
        swap_attention(model, "local", local_context=size, **first)
        assert [x.local_context for x in inner(model.encoder)] == [5, size]
    assert not inner(model.encoder)[1].global_tokens
    model.save_pretrained(tmp_path)
    assert torch.equal(LanguageModel.from_pretrained(tmp_path)(TOKENS), model(TOKENS))
    assert torch.equal(swap_attention(model, "full")(TOKENS), before)
    assert kinds(model.encoder) == ["Local", "Full"]


@pytest.mark.parametrize("old", ["causal-linear", "delta", "conditional-full:retention"])
@pytest.mark.parametrize("new", ["full", "exact-topk", "aft-simple", "conditional-full:full"])
@pytest.mark.parametrize("is_decoder", [False, True])
def test_a_causal_stack_stays_causal(old, new, is_decoder):
    sizes = {"n_layers": 2, "n_heads": 2, "query_dimensions": 8, "value_dimensions": 8}
    builder = TransformerDecoderBuilder.from_kwargs(self_attention_type=old, **sizes)
    model, memory = (builder.get(), [X[:, :5]]) if is_decoder else (encoder(old), [])
    swap_attention(model.eval(), new, [0])
    assert_close(model(X, *memory)[:, :6], model(X[:, :6], *memory))
    swap_attention(model, new, [1])
    assert_close(model(X, *memory)[:, :6], model(X[:, :6], *memory))


@pytest.mark.parametrize("name", ["linear", "reformer", "conditional-full:linear"])
def test_a_type_that_sees_later_tokens_is_refused_in_any_causal_stack(name):
    for model in encoder("retention"), encoder("full", causal=True), encoder(["delta", "full"]):
        assert_refused(model, "causal is True", name)
    assert_refused(gated_model(), "causal is True|cannot be gated", name)
    assert not swap_attention(encoder("full"), name).layers[0].attention.causal


@pytest.mark.parametrize("scores", SCORES, ids=str)
@pytest.mark.parametrize("old", ["full", "conditional-full:block-sparse"])
def test_scores_and_dropout_carry_over(old, scores):
    model = encoder(old, attention_dropout=0.3, **scores).eval()
    for name, weight in model.named_parameters():
        weight.data += name.endswith("sinks")
    before = model(X)
    for name, options in (
        ("block-sparse", {}),
        ("conditional-full:local", {"local_context": 99, "length_limit": 0}),
        ("conditional-full:full", {"length_limit": 99}),
        ("full", {"sinks": True} if "sinks" in scores else {}),
    ):
        assert_close(swap_attention(model, name, **options)(X), before)
        assert {x.p for x in inner(model)[0].modules() if isinstance(x, nn.Dropout)} == {0.3}


@pytest.mark.parametrize("scores", SCORES, ids=str)
def test_a_gated_softmax_keeps_its_gate_and_its_scores(scores, tmp_path):
    model = swap_attention(gated_model(), "full", **scores)
    before, weights = model(TOKENS), set(model.parameters())
    for name in "block-sparse", "full":
        assert_close(swap_attention(model, name)(TOKENS), before)
        assert set(model.parameters()) == weights
        assert inner(model.encoder)[0].inner_attention.dropout.p == 0.3
    model.save_pretrained(tmp_path)
    assert_close(LanguageModel.from_pretrained(tmp_path)(TOKENS), before)


@pytest.mark.parametrize("name", ["delta", "gated-linear"])
def test_the_gate_stays_around_a_type_with_none_on_its_output(name):
    model = gated_model()
    weights = set(model.parameters())
    assert weights < set(swap_attention(model, name).parameters())
    assert model.generate(PROMPTS, 3) == [greedy(model, x, 3) for x in PROMPTS]


@pytest.mark.parametrize("scores", SCORES[1:], ids=str)
@pytest.mark.parametrize("new", ["exact-topk", "reformer", "conditional-full:exact-topk"])
def test_a_softmax_that_lacks_a_score_option_is_refused_until_that_is_waived(new, scores):
    model, (name,) = encoder("full", **scores).eval(), scores
    assert_refused(model, f"has {name}", new)
    swap_attention(model, new, **{name: None if name == "softcap" else False})
    assert not any(getattr(x, name, None) for x in inner(model)[0].modules())


def test_alibi_is_never_dropped():
    model = encoder("full", alibi=True)
    assert_refused(model, "has alibi", "causal-linear")
    assert_refused(model, "global_tokens", "local", local_context=4, global_tokens=1)


def test_a_learned_scale_stays_the_same_parameter():
    scale = nn.Parameter(torch.tensor(0.7))
    model = swap_attention(encoder("full", softmax_temp=scale), "exact-topk")
    assert all(x.softmax_temp is scale for x in inner(model))


@pytest.mark.parametrize(
    ("name", "built", "options"),
    [
        ("gated-deltanet", {"conv_size": 2, "n_value_heads": 4, "bias": False}, {}),
        ("gla", {"conv_size": 2, "bias": "qkv"}, {"norm_eps": 1e-6}),
        ("aft-full", {"max_sequence_length": 20, "aft_legacy": True}, {"aft_parameterization": 64}),
        ("block-sparse", {"block_size": 2, "n_blocks": 3}, {"attention_dropout": 0.2}),
    ],
)
def test_a_type_that_stays_keeps_its_options_and_weights(name, built, options):
    model = encoder(name, **built).eval()
    before, weights = model(X), set(model.parameters())
    assert torch.equal(swap_attention(model, name, **options)(X), before)
    assert set(model.parameters()) == weights


def test_options_that_would_lose_weights_are_refused():
    assert_refused(encoder("kda"), "convolution.weight", "kda", conv_size=2)


def test_random_features_carry_over():
    model = encoder("linear", feature_map=Favor.factory(deterministic_eval=True)).eval()
    maps = [x.feature_map for x in inner(model)]
    assert [x.feature_map for x in inner(swap_attention(model, "causal-linear"))] == maps


def test_a_recurrent_stack_and_a_twin_keep_the_same_things():
    sizes = {"n_layers": 2, "n_heads": 2, "query_dimensions": 8, "value_dimensions": 8}
    options = {"attention_type": ["delta", "full"], "softcap": 0.3, "alibi": True}
    stack = RecurrentEncoderBuilder.from_kwargs(**sizes, **options).get().eval()
    before = stack.prefill(X)[0]
    assert_close(swap_attention(stack, "block-sparse").prefill(X)[0], before)
    model = encoder("retention").eval()
    twin = to_recurrent(model)
    swap_attention(model, "full")
    assert_close(twin.prefill(X)[0], model(X, TriangularCausalMask(12)))


def test_a_window_is_not_dropped_on_short_inputs():
    model, name = encoder("local", local_context=4).eval(), "conditional-full:local"
    assert_refused(model, "window", name, local_context=4)
    assert_refused(model, "window", name, local_context=6, length_limit=8)
    assert kinds(swap_attention(model, name, [0, 1], local_context=4)) == ["ConditionalFull"] * 2
    before = model(X)
    assert torch.equal(swap_attention(model, name, attention_dropout=0.2)(X), before)


@pytest.mark.parametrize("scores", [*SCORES, {"softmax_temp": 2.0, "sinks": True}], ids=str)
@pytest.mark.parametrize("new", ["gla", "linear", "aft-simple", "conditional-full:linear"])
def test_a_type_with_no_softmax_is_refused_until_the_scores_are_waived(new, scores):
    model = encoder("full", **scores).eval()
    waivers = {name: False if value is True else None for name, value in scores.items()}
    way_out = ", ".join(f"{name}={off}" for name, off in waivers.items())
    assert_refused(model, f"has {' and '.join(scores)}, .* pass {way_out} to", new)
    assert swap_attention(model, new, **waivers)(X).isfinite().all()
    assert "Full" not in kinds(model)


def test_a_branch_that_never_had_the_scores_needs_no_waiver():
    model = encoder("conditional-full:linear", softcap=0.3, softmax_temp=2.0).eval()
    before = model(X)
    swap_attention(model, "conditional-full:linear", layers=[0, 1], length_limit=99)
    assert torch.equal(model(X), before)
