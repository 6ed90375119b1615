"""Downloaded checkpoints run through their counterparts, and give what they gave."""

import pytest
import torch
import transformers

from fast_transformers import accelerate

pytestmark = pytest.mark.pretrained

TEXTS = ["The capital of France, which lies on the Seine, is", "Once upon a time, once upon a"]
WAYS = [{}, {"num_beams": 3}, {"do_sample": True}, {"prompt_lookup_num_tokens": 3}]


def rarely(*names):
    return [pytest.param(name, marks=pytest.mark.sweep) for name in names]


def inputs_for(model, name, side):
    seeded = torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 224, 224, generator=seeded)}
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(1, 80, 3000, generator=seeded)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


def assert_the_same(model, run):
    expected = run()
    with accelerate(model) as handle:
        found = run()
    assert "in its place (calls" in str(handle) and "in its place, because" not in str(handle)
    for got, want in zip(found, expected, strict=True):
        assert got.shape == want.shape
        assert (got - want).abs().max() <= 1e-4 * want.abs().max() * want.is_floating_point()


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        *rarely(
            "FacebookAI/roberta-base",
            "FacebookAI/xlm-roberta-base",
            "distilbert/distilbert-base-uncased",
            "sentence-transformers/all-mpnet-base-v2",
            "answerdotai/ModernBERT-base",
            "google/vit-base-patch16-224",
        ),
    ],
)
@torch.no_grad()
def test_encoders(name):
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    batches = [inputs_for(model, name, side) for side in ("left", "right")]
    assert_the_same(model, lambda: [model(**x).last_hidden_state for x in batches])


@pytest.mark.parametrize(
    "name",
    [
        "google/flan-t5-small",
        *rarely(
            "google-t5/t5-small",
            "facebook/bart-large-cnn",
            "openai/whisper-tiny",
            "distilbert/distilgpt2",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
        ),
    ],
)
@torch.no_grad()
def test_generation(name):
    config = transformers.AutoConfig.from_pretrained(name)
    model = getattr(transformers, config.architectures[0]).from_pretrained(
        name, dtype=torch.float32
    )
    inputs = inputs_for(model, name, "left")
    start = {"decoder_input_ids": torch.full((len(next(iter(inputs.values()))), 3), 5)}

    def run():
        results = [model(**inputs, **start if config.is_encoder_decoder else {}).logits]
        for way in WAYS:
            torch.manual_seed(0)
            given = {
                key: x[:1] if "prompt_lookup_num_tokens" in way else x for key, x in inputs.items()
            }
            options = {"num_beams": 1, "min_length": 0, "max_new_tokens": 8} | way
            results.append(model.generate(**given, **options))
        return results

    assert_the_same(model, run)
