"""Models that people already have, under `accelerate` and untouched.

Speed does not depend on the weights, so these are random, in the shapes of the published models.
"""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from traffic import MINILM as MINILM_NAME
from traffic import mixed_texts, tokenizer
from works import XQUAD, E, H, Row, Work, random, torch_model

BERT_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "intermediate_size": 3072}
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
WHISPER_BASE = {
    "d_model": 512,
    "encoder_layers": 6,
    "encoder_attention_heads": 8,
    "encoder_ffn_dim": 2048,
}
# One period of the hybrid stack: three delta layers, then a softmax layer.
QWEN3_5 = {
    "vocab_size": 8192,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
}
MAMBA = {"vocab_size": 1000, "hidden_size": 768, "num_hidden_layers": 2}
MAMBA2 = MAMBA | {"num_heads": 24, "n_groups": 1}


def _built(family: str, name: str, sizes: dict[str, Any]) -> nn.Module:
    kind = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)
    torch.manual_seed(0)
    return kind(kind.config_class(**sizes)).eval()


def _tokens(*shape: int) -> Tensor:
    return torch.randint(1000, shape, generator=torch.Generator().manual_seed(0))


def encoder(
    sizes: dict[str, Any], batch: int, length: int, exact: bool, name: str = "Bert"
) -> tuple[nn.Module, Work]:
    model = _built(name.lower(), f"{name}Model", sizes)
    tokens = _tokens(1, min(length, 512)) if exact else _tokens(batch, length)
    return model, torch.no_grad()(lambda: [model(tokens).last_hidden_state])


def whisper(exact: bool) -> tuple[nn.Module, Work]:
    model, sound = _built("whisper", "WhisperEncoder", WHISPER_BASE), *random((1, 80, 3000))
    return model, torch.no_grad()(lambda: [model(sound).last_hidden_state])


def prompt(
    family: str,
    name: str,
    sizes: dict[str, Any],
    exact: bool,
    dtype: torch.dtype = torch.float32,
    length: int = 2048,
) -> tuple[nn.Module, Work]:
    model, tokens = _built(family, name, sizes).to(dtype), _tokens(1, 128 if exact else length)
    return model, torch.no_grad()(lambda: [model(tokens, logits_to_keep=1).logits])


def training(
    family: str, name: str, sizes: dict[str, Any], exact: bool, dtype: torch.dtype, length: int
) -> tuple[nn.Module, Work]:
    model, tokens = _built(family, name, sizes).to(dtype), _tokens(1, 128 if exact else length)
    return model, _step(model.train(), {"input_ids": tokens, "labels": tokens})


def _step(model: nn.Module, inputs: dict[str, Tensor]) -> Work:
    """Forward and backward, with no optimiser."""

    def step() -> list[Tensor]:
        model.zero_grad()
        (loss := model(**inputs).loss).backward()
        return [loss.detach(), torch.stack([x.grad.norm() for x in model.parameters()])]

    return step


def _xquad_batches() -> list[Any]:
    texts, encode = mixed_texts(), tokenizer(MINILM_NAME)
    options = {"padding": True, "truncation": True, "max_length": 256, "return_tensors": "pt"}
    return [encode(texts[i : i + 32], **options) for i in range(0, len(texts), 32)]


def embedding(exact: bool) -> tuple[nn.Module, Work]:
    model, batches = _built("bert", "BertModel", MINILM), _xquad_batches()[: 1 if exact else None]

    def mean(batch: Any) -> Tensor:
        real = batch.attention_mask[..., None]
        return (model(**batch).last_hidden_state * real).sum(1) / real.sum(1)

    return model, torch.no_grad()(lambda: list(map(mean, batches)))


def fine_tuning(exact: bool) -> tuple[nn.Module, Work]:
    model = _built("bert", "BertForSequenceClassification", BERT_BASE).train(not exact)
    inputs = {**_xquad_batches()[0], "labels": torch.arange(32) % 2}
    return model, _step(model, {name: x[: 4 if exact else 32] for name, x in inputs.items()})


def training_step(exact: bool) -> tuple[nn.Module, Work]:
    """The two sides draw different dropout masks, so they are compared without."""
    model = torch_model().train(not exact)
    x, target = random(*2 * [(4, 100 if exact else 1000, H * E)])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        return [loss.detach(), torch.stack([weight.grad.norm() for weight in model.parameters()])]

    return model, step


def side(build: Callable[[bool], tuple[nn.Module, Work]], ours: bool, *, exact: bool) -> Work:
    model, work = build(exact)
    if ours:
        import_module("fast_transformers").accelerate(model, build in (embedding, fine_tuning))
    return work


_LLAMA = "llama", "LlamaForCausalLM", SMOLLM2
_MAMBA, _MAMBA2 = ("mamba", "MambaForCausalLM", MAMBA), ("mamba2", "Mamba2ForCausalLM", MAMBA2)
_WORKS = {
    "BERT-base, 8 × 512": partial(encoder, BERT_BASE, 8, 512),
    "Whisper-base's encoder, 30 s": whisper,
    "SmolLM2-135M, prompt of 2,048": partial(prompt, *_LLAMA),
    "ModernBERT-base, 4,096 tokens": partial(encoder, {}, 1, 4096, name="ModernBert"),
    "SmolLM2-135M, bfloat16, prompt of 512": partial(
        prompt, *_LLAMA, dtype=torch.bfloat16, length=512
    ),
    "SmolLM2-135M, bfloat16, training on 512": partial(
        training, *_LLAMA, dtype=torch.bfloat16, length=512
    ),
    "2 layers of Mamba, prompt of 1,024": partial(prompt, *_MAMBA, length=1024),
    # On 1,024 tokens the untouched model takes minutes.
    "2 layers of Mamba, training on 256": partial(
        training, *_MAMBA, dtype=torch.float32, length=256
    ),
    "2 layers of Mamba-2, prompt of 1,024": partial(prompt, *_MAMBA2, length=1024),
    "2 layers of Mamba-2, training": partial(training, *_MAMBA2, dtype=torch.float32, length=1024),
    "4 layers of Qwen3.5, prompt of 2,048": partial(
        prompt, "qwen3_5", "Qwen3_5ForCausalLM", QWEN3_5
    ),
    "nn.TransformerEncoder, training, 4 × 1,000": training_step,
    "MiniLM, 16 tokens": partial(encoder, MINILM, 1, 16),
}
if XQUAD in os.environ:
    _WORKS["MiniLM embeds XQuAD, skip_padding"] = embedding
    _WORKS["BERT-base, fine-tuning on XQuAD, skip_padding"] = fine_tuning
ROWS = [
    Row(
        f"accelerate {name}", partial(side, build, True), {"untouched": partial(side, build, False)}
    )
    for name, build in _WORKS.items()
]
