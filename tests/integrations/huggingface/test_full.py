"""With "full", a switched model computes what it did before."""

import copy
import pickle

import pytest
import torch
from integrations.huggingface import tiny
from integrations.huggingface.tiny import (
    assert_close,
    assert_same_logits,
    batch,
    build,
    generate,
    switched,
)
from transformers import BridgeTowerConfig, BridgeTowerModel, DynamicCache

from fast_transformers.integrations.huggingface import use_attention

DECODERS = ["llama", "gpt2", "mistral"]


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize(
    "family", [*DECODERS, "bert", "modernbert", "qwen3_5", "gemma2", "gpt_oss"]
)
def test_logits(family, padding):
    model = build(family)
    assert_same_logits(switched(model), model, batch(padding))


@pytest.mark.parametrize("family", ["mistral", "modernbert"])
def test_windows_on_a_long_input(backend, family):
    model = build(family)
    assert_same_logits(switched(model), model, batch("left", length=300))


@pytest.mark.parametrize(("padding", "num_beams"), [(None, 1), ("left", 2)])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", DECODERS)
def test_generate(family, cache, num_beams, padding):
    model, inputs = build(family), batch(padding)
    options = {"cache_implementation": cache, "num_beams": num_beams}
    assert_close(generate(switched(model), inputs, **options), generate(model, inputs, **options))


@pytest.mark.parametrize("family", DECODERS)
def test_a_prompt_in_two_pieces(family):
    model, tokens = build(family), batch()["input_ids"]
    ours, cache = switched(model), DynamicCache(config=model.config)
    pieces = [ours(piece, cache=cache).logits for piece in tokens.split([6, 4], 1)]
    assert_close(torch.cat(pieces, 1), model(tokens).logits)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_a_soft_cap_and_sinks_train_and_generate(backend, family):
    model, inputs = build(family), batch("left")
    ours = switched(model)
    assert_close(tiny.gradients(ours, inputs), tiny.gradients(model, inputs))
    assert_close(generate(ours, inputs), generate(model, inputs))


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5", "gemma2", "gpt_oss"])
def test_attention_weights_are_those_of_eager(family):
    model, inputs = build(family, attn_implementation="eager"), batch("right")
    inputs["attention_mask"][1, -1] = 1  # Every window of four holds a key.
    packed = {"position_ids": torch.arange(10)[None] % 4, "use_cache": False}
    calls = [inputs, {"input_ids": inputs["input_ids"]} | packed]
    for call in [inputs | {"decoder_input_ids": inputs["input_ids"]}] if family == "t5" else calls:
        ours, theirs = (one(**call, output_attentions=True) for one in (switched(model), model))
        names = [name for name in theirs if name.endswith("attentions")]
        assert theirs[names[0]]
        assert_close(*([one[name] for name in (*names, "logits")] for one in (ours, theirs)))


def test_the_types_own_score_options_apply():
    capped, plain = build("gemma2"), build("gemma2", attn_logit_softcapping=None)
    plain.load_state_dict(capped.state_dict())
    assert_same_logits(switched(plain, softcap=0.5), capped, batch())


def test_position_bias_and_cross_attention():
    model, inputs = build("t5", decoder_start_token_id=0), batch("right")
    assert_close(generate(switched(model), inputs), generate(model, inputs))
    inputs["decoder_input_ids"] = batch()["input_ids"]
    assert_close(tiny.gradients(switched(model), inputs), tiny.gradients(model, inputs))


def test_a_causal_flag_that_only_eager_attention_has_met_is_ignored():
    """BridgeTower marks its image layers as causal, gives them no mask, and has no sdpa."""
    size = {"hidden_size": 64, "num_hidden_layers": 1}
    text = size | {"vocab_size": tiny.VOCABULARY, "num_attention_heads": 4, "intermediate_size": 8}
    config = BridgeTowerConfig(text_config=text, vision_config=size | {"image_size": 32}, **size)
    model = BridgeTowerModel(config).eval()
    inputs = batch() | {"pixel_values": torch.randn(2, 3, 32, 32)}
    assert_close(switched(model)(**inputs).image_features, model(**inputs).image_features)


@pytest.mark.parametrize("kind", ["bool", "additive", "bias"])
def test_a_4d_mask_from_the_caller(kind):
    model, tokens = build("llama"), batch()["input_ids"]
    mask = (torch.rand(2, 1, 10, 10) > 0.5) | torch.eye(10, dtype=torch.bool)
    if kind != "bool":
        mask = (torch.randn(mask.shape) * (kind == "bias")).where(mask, torch.finfo().min)
    assert_close(*(one(tokens, attention_mask=mask).logits for one in (switched(model), model)))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_gradients(backend, family, checkpointing):
    model, inputs = build(family).train(), batch("right")
    ours = switched(model)
    if checkpointing:
        ours.activation_checkpointing_enable()
    assert_close(tiny.gradients(ours, inputs), tiny.gradients(model, inputs))


def test_dropout_follows_the_model_unless_given():
    model, inputs = build("llama", attention_dropout=0.5), batch()
    expected = model(**inputs).logits
    ours = switched(model)
    assert (ours.train()(**inputs).logits - expected).abs().max() > 0.1
    assert_close(ours.eval()(**inputs).logits, expected)
    assert_close(switched(model, attention_dropout=0).train()(**inputs).logits, expected)


def test_bfloat16_is_as_close_to_float32_as_sdpa():
    model, inputs = build("llama"), batch()
    exact = model(**inputs).logits
    model = model.bfloat16()
    ours, theirs = ((one(**inputs).logits - exact).norm() for one in (switched(model), model))
    assert ours < 2 * theirs


def test_other_models_are_left_alone_even_with_a_shared_config():
    model, inputs = build("llama"), batch()
    sibling = type(model)(model.config).eval()
    before, keys = sibling(**inputs).logits, list(model.state_dict())
    narrow = use_attention(model, "local", local_context=2)(**inputs).logits
    switched(sibling, "local", local_context=8)
    assert sibling.config._attn_implementation == "sdpa"
    assert torch.equal(sibling(**inputs).logits, before)
    assert torch.equal(model(**inputs).logits, narrow)
    assert list(model.state_dict()) == keys


def test_copying_saving_and_switching_back(tmp_path):
    model, inputs = build("llama"), batch()
    ours = switched(model, "local", local_context=2)
    narrow = ours(**inputs).logits
    assert (narrow - model(**inputs).logits).abs().max() > 0.1
    for clone in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert torch.equal(clone(**inputs).logits, narrow)
    ours.save_pretrained(tmp_path)
    assert_same_logits(type(model).from_pretrained(tmp_path), model, inputs)
    ours.set_attn_implementation("sdpa")
    assert_same_logits(ours, model, inputs)


@pytest.mark.slow
def test_a_compiled_model_has_one_graph_and_generates():
    model, inputs = build("llama"), batch("left")
    ours = switched(model)
    assert_same_logits(torch.compile(ours, backend="eager", fullgraph=True), model, inputs)
    ours.forward = torch.compile(ours.forward, backend="eager")
    assert_close(generate(ours, inputs, cache_implementation="static"), generate(model, inputs))
