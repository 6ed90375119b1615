"""Attentions other than "full": what they compute, and what they refuse."""

import pytest
import torch
from integrations.huggingface import tiny
from integrations.huggingface.tiny import (
    CAUSAL,
    assert_close,
    assert_same_logits,
    batch,
    build,
    generate,
    switched,
)

from fast_transformers.feature_maps import Favor
from fast_transformers.integrations.huggingface import use_attention


@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("bert", "improved-clustered", {"clusters": 2, "topk": 10}),
        ("bert", "local", {"local_context": 20}),
        ("gpt2", "exact-topk", {"topk": 10}),
        ("mistral", "exact-topk", {"topk": 4}),
        ("mistral", "local", {"local_context": 20}),
        ("modernbert", "exact-topk", {"topk": 10}),
        ("llama", "conditional-full:causal-linear", {}),
    ],
)
def test_settings_that_amount_to_full_attention(family, name, options, padding):
    model = build(family)
    assert_same_logits(switched(model, name, **options), model, batch(padding))


def test_local_is_a_sliding_window():
    windowed, unlimited = build("mistral"), build("mistral", sliding_window=None)
    unlimited.load_state_dict(windowed.state_dict())
    assert_same_logits(use_attention(unlimited, "local", local_context=6), windowed, batch("left"))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", CAUSAL)
def test_a_cache_and_padding_change_nothing(name, cache):
    model, inputs = switched(build("llama"), name, **CAUSAL[name]), batch("left")
    tokens, logits = generate(model, inputs, cache_implementation=cache)
    alone = model(tokens[1:, 3:-1], use_cache=False).logits
    assert_close(torch.stack(logits, 1)[1:], alone[:, -len(logits) :])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("linear", {}),
        ("linear", {"feature_map": Favor.factory(deterministic_eval=True)}),
        ("clustered", {"clusters": 2}),
        ("improved-clustered", {"clusters": 2, "topk": 2}),
        ("reformer", {"chunk_size": 4}),
    ],
)
def test_padded_tokens_reach_nothing(name, options):
    model, inputs = switched(build("bert"), name, **options), batch("right")
    model(**inputs)
    results = []
    for filler in 1, 2:
        inputs["input_ids"][1, -3:] = filler
        torch.manual_seed(0)
        results.append(model(**inputs).logits[1, :-3])
    assert_close(*results)


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_matrix_from_the_caller_is_recognised(name):
    model, inputs = switched(build("llama"), name, **CAUSAL[name]), batch("left")
    real = inputs["attention_mask"].bool()
    matrix = real[:, None, None].expand(2, 1, 10, 10).tril()
    logits = model(inputs["input_ids"], attention_mask=matrix).logits
    assert_close(logits[real], model(**inputs).logits[real])


def test_linear_attention_trains_once_dropout_is_waived():
    model, inputs = build("bert").train(), batch("right")
    with pytest.raises(ValueError, match="attention_dropout=0"):
        switched(model, "linear")(**inputs)
    gradients = tiny.gradients(switched(model, "linear", attention_dropout=0), inputs)
    assert gradients["bert.encoder.layer.0.attention.self.key.weight"].norm() > 0


@pytest.mark.parametrize(
    ("family", "name", "call", "message"),
    [
        ("llama", "linear", {}, "causal-linear"),
        ("llama", "clustered", {}, "attn_mask is not all True"),
        ("bert", "causal-linear", {}, "not lower triangular"),
        ("mistral", "causal-linear", {}, "sliding window of 4 tokens"),
        ("gemma2", "exact-topk", {}, "soft cap"),
        ("gpt_oss", "exact-topk", {}, "sinks"),
        ("llama", "causal-linear", {"output_attentions": True}, "attention weights"),
        (
            "llama",
            "full",
            {"cu_seq_lens_q": torch.tensor([0, 4])},
            "must rise from 0 to the number",
        ),
        ("t5", "linear", {"decoder_input_ids": torch.ones(2, 3).long()}, "position bias"),
    ],
)
def test_what_an_attention_cannot_honour_raises(family, name, call, message):
    with pytest.raises(ValueError, match=message):
        switched(build(family), name, clusters=2)(**batch(), **call)


@pytest.mark.filterwarnings("ignore:.*not strictly causal")
def test_reformer_refuses_a_cache():
    with pytest.raises(ValueError, match="self attention"):
        generate(switched(build("llama"), "reformer"), batch())


@pytest.mark.parametrize(
    ("family", "name", "options", "message"),
    [
        ("llama", "delta", {}, "weights of its own"),
        ("llama", "conditional-full:gated-linear", {}, "weights of its own"),
        ("llama", "aft-full", {}, "weights of its own"),
        ("llama", "ful", {}, "Did you mean 'full'"),
        ("llama", "local", {}, "local_context is required"),
        ("llama", "full", {"top_k": 3}, "Did you mean 'topk'"),
        ("bloom", "full", {}, "cannot be switched"),
    ],
)
def test_a_refused_switch_leaves_the_model_as_it_was(family, name, options, message):
    model = build(family)
    before = model.config._attn_implementation
    with pytest.raises(ValueError, match=message):
        use_attention(model, name, **options)
    assert model.config._attn_implementation == before


def test_only_models_of_transformers_can_be_switched():
    with pytest.raises(TypeError, match="PreTrainedModel"):
        use_attention(torch.nn.Linear(2, 2), "full")
