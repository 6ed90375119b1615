"""Real checkpoints, which are downloaded, and a transformer from timm."""

import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from integrations.huggingface.tiny import generate

from fast_transformers import accelerate

pytestmark = [pytest.mark.pretrained, pytest.mark.usefixtures("any_size", "routes_alone")]

TEXTS = ["The capital of France, which lies on the Seine, is", "Once upon a time"]


@torch.no_grad()
def assert_unchanged(model, ran, logits, inputs=None):
    """The logits, and with `inputs` the tokens and logits of generation too."""

    def results():
        tokens, steps = generate(model, inputs) if inputs else (None, ())
        return tokens, logits(), *steps

    tokens, *expected = results()
    with accelerate(model):
        our_tokens, *found = results()
    assert tokens is None or torch.equal(our_tokens, tokens)
    for got, want in zip(found, expected, strict=True):
        assert (got - want).abs().max() < 1e-4 * want.abs().max()
    assert ran["softmax"]


def load(kind, name):
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, dtype=torch.float32)


def tokenized(name, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(TEXTS, padding=True, return_tensors="pt")


def test_bert(ran):
    name = "google-bert/bert-base-uncased"
    model, inputs = load("MaskedLM", name), tokenized(name, "right")
    assert_unchanged(model, ran, lambda: model(**inputs).logits)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_language_models(ran, name):
    model, inputs = load("CausalLM", name), tokenized(name, "left")
    assert_unchanged(model, ran, lambda: model(**inputs).logits, inputs)


def test_t5(ran):
    name = "google-t5/t5-small"
    model, inputs = load("Seq2SeqLM", name), tokenized(name, "right")
    assert_unchanged(model, ran, lambda: model(**inputs, labels=inputs.input_ids).logits, inputs)


def test_vit(ran):
    model = load("ImageClassification", "google/vit-base-patch16-224")
    image = torch.randn(1, 3, 224, 224)
    assert_unchanged(model, ran, lambda: model(image).logits)


@torch.no_grad()
def test_whisper(ran):
    name = "openai/whisper-tiny"
    model, extract = load("SpeechSeq2Seq", name), transformers.WhisperFeatureExtractor()
    tone = torch.arange(16000).mul(0.1).sin().numpy()
    sound = extract(tone, sampling_rate=16000, return_tensors="pt").input_features
    tokens = model.generate(sound, max_new_tokens=5, language="en")
    assert_unchanged(model, ran, lambda: model(sound, decoder_input_ids=tokens).logits)
    with accelerate(model):
        assert torch.equal(model.generate(sound, max_new_tokens=5, language="en"), tokens)


@pytest.fixture
def timm():
    """timm imports torchvision for its data loaders, and no build of that fits every torch."""
    if find_spec("timm") is None:
        pytest.skip("needs `pip install --no-deps timm`")
    with pytest.MonkeyPatch.context() as patch:
        if find_spec("torchvision") is None:
            parts = "datasets", "ops", "ops.misc", "transforms", "transforms.functional"
            for name in "torchvision", *(f"torchvision.{part}" for part in parts):
                unused = {"FrozenBatchNorm2d": type("Unused", (torch.nn.Module,), {})}
                patch.setitem(sys.modules, name, MagicMock(__spec__=None, **unused))
        import timm
    return timm


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"])
def test_timm(ran, timm, name, monkeypatch):
    monkeypatch.setattr(timm.layers.config, "_USE_FUSED_ATTN", 2)  # Swin's is off by default.
    model, image = timm.create_model(name).eval(), torch.randn(1, 3, 224, 224)
    assert_unchanged(model, ran, lambda: model(image))
    assert ran["softmax"] == 12
