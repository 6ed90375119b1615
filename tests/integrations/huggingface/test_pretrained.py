"""Real checkpoints, which are downloaded."""

import pytest
import torch
from integrations.huggingface.tiny import assert_close, generate
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForQuestionAnswering,
    AutoTokenizer,
)

from fast_transformers.builders import TransformerEncoderBuilder
from fast_transformers.integrations.huggingface import use_attention
from fast_transformers.weight_mapper import HugginfaceBertEncoderMapper

pytestmark = pytest.mark.pretrained

TEXTS = ["The capital of France, which lies on the Seine, is", "Once upon a time"]


def load(auto_class, name, padding_side="right"):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side=padding_side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = auto_class.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa")
    return model, tokenizer(TEXTS, padding=True, return_tensors="pt")


@torch.no_grad()
def test_distilbert_matches_sdpa():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    model, inputs = load(AutoModelForQuestionAnswering, name)
    expected = model(**inputs).to_tuple()
    assert_close(use_attention(model, "full")(**inputs).to_tuple(), expected)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
def test_logits_and_generation_match_sdpa(name):
    model, inputs = load(AutoModelForCausalLM, name, padding_side="left")

    def results():
        searches = {}, {"num_beams": 3}, {"cache_implementation": "static"}
        logits = model(**inputs).logits[inputs["attention_mask"].bool()]
        return logits, [generate(model, inputs, **search) for search in searches]

    expected = results()
    use_attention(model, "full")
    assert_close(results(), expected)


@torch.no_grad()
def test_bert_weights_load_into_our_encoder():
    bert, inputs = load(AutoModel, "google-bert/bert-base-uncased")
    encoder = TransformerEncoderBuilder.from_kwargs(
        n_layers=12,
        n_heads=12,
        feed_forward_dimensions=3072,
        activation="gelu",
        final_normalization=False,
    ).get()
    encoder.load_state_dict(HugginfaceBertEncoderMapper().map(bert.encoder.state_dict()))
    for module in encoder.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.eps = bert.config.layer_norm_eps
    real = inputs["attention_mask"].bool()
    output = encoder.eval()(bert.embeddings(inputs["input_ids"]), length_mask=real)
    assert_close(output[real], bert(**inputs).last_hidden_state[real])
