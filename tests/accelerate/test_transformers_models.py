"""Tiny random models of transformers compute what they did."""

import copy
import pickle

import pytest
import torch
from integrations.huggingface import tiny
from integrations.huggingface.tiny import assert_close, batch, build, generate

from fast_transformers import accelerate
from fast_transformers._support.torch_internals.modes import function_modes

pytestmark = pytest.mark.usefixtures("any_size", "routes_alone")


@pytest.mark.parametrize(
    ("family", "implementation"),
    [
        *((family, "sdpa") for family in ("llama", "gpt2", "t5", "qwen3_5")),
        *((family, "eager") for family in ("gemma2", "gpt_oss", "t5")),
    ],
)
def test_logits_gradients_and_generation(ran, family, implementation):
    model = build(family, attn_implementation=implementation, decoder_start_token_id=0)
    inputs = batch("left")
    decoder = {"decoder_input_ids": batch()["input_ids"]} if family == "t5" else {}

    def results():
        call = inputs | decoder
        return model(**call).logits, tiny.gradients(model, call), generate(model, inputs)

    expected = results()
    with accelerate(model) as handle:
        assert_close(results(), expected)
    assert ran["softmax"] >= 7 and bool(ran["scan"]) == (family == "qwen3_5")
    assert ": attention, because" not in str(handle)


def test_conv1d_is_a_dense_layer(any_processor, use_own_products):
    use_own_products()
    model, x = build("gpt2", hidden_size=128).transformer.h[0].mlp, torch.randn(2, 150, 128)

    def results():
        return (y := model(x)), torch.autograd.grad(y.mean(), list(model.parameters()))

    expected = results()
    with accelerate(model) as handle:
        assert_close(results(), expected)
    assert "2 × Conv1D: dense layer (calls: 2)" in str(handle)


def test_no_mode_runs_in_a_model_that_needs_none():
    model, modes = build("bert"), []
    for module in model.modules():
        module.register_forward_hook(lambda *_: modes.extend(function_modes()))
    with accelerate(model):
        model(**batch("right"))
    assert not modes


def test_eager_attention_still_gives_its_weights():
    model, inputs = build("gemma2"), batch()
    with accelerate(model):
        found = model(**inputs, output_attentions=True).attentions
    assert len(found) == 2
    assert_close(found, model(**inputs, output_attentions=True).attentions)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_checkpointing_with_dropout(ran, family):
    model, inputs, found = build(family, attention_dropout=0.5).train(), batch("right"), []
    with accelerate(model):
        for _ in range(2):
            torch.manual_seed(0)
            found.append(tiny.gradients(model, inputs))
            model.activation_checkpointing_enable()
    assert_close(*found)
    assert ran["softmax"] == 2 + 4


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5"])
def test_saving_and_copying(ran, family, tmp_path):
    model, inputs = build(family), batch()
    expected = model(**inputs).logits
    with accelerate(model):
        model.save_pretrained(tmp_path)
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for weight in model.parameters():
        weight.data.zero_()
    for twin in *copies, type(model).from_pretrained(tmp_path):
        assert_close(twin(**inputs).logits, expected)
    assert ran["softmax"] + ran["scan"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "qwen3_5"])
def test_compiling(family):
    model, inputs = build(family), batch("left")
    expected = model(**inputs).logits
    with accelerate(model):
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert_close(compiled(**inputs, use_cache=False).logits, expected)
