"""Models that people already have, under `accelerate` and untouched.

Speed does not depend on the weights, so these are random, in the shapes of the published models.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from works import E, H, Row, Work, random, torch_model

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


def _built(family: str, name: str, sizes: dict[str, Any]) -> nn.Module:
    kind = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)
    torch.manual_seed(0)
    return kind(kind.config_class(**sizes)).eval()


def _tokens(*shape: int) -> Tensor:
    return torch.randint(1000, shape, generator=torch.Generator().manual_seed(0))


def encoder(sizes: dict[str, Any], batch: int, length: int, exact: bool) -> tuple[nn.Module, Work]:
    model, tokens = _built("bert", "BertModel", sizes), _tokens(1 if exact else batch, length)
    return model, torch.no_grad()(lambda: [model(tokens).last_hidden_state])


def whisper(exact: bool) -> tuple[nn.Module, Work]:
    model, sound = _built("whisper", "WhisperEncoder", WHISPER_BASE), *random((1, 80, 3000))
    return model, torch.no_grad()(lambda: [model(sound).last_hidden_state])


def prompt(
    family: str, name: str, sizes: dict[str, Any], exact: bool, dtype: torch.dtype = torch.float32
) -> tuple[nn.Module, Work]:
    model, tokens = _built(family, name, sizes).to(dtype), _tokens(1, 128 if exact else 2048)
    return model, torch.no_grad()(lambda: [model(tokens, logits_to_keep=1).logits])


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
        import_module("fast_transformers").accelerate(model)
    return work


_WORKS = {
    "BERT-base, 8 × 512": partial(encoder, BERT_BASE, 8, 512),
    "Whisper-base's encoder, 30 s": whisper,
    "SmolLM2-135M, prompt of 2,048": partial(prompt, "llama", "LlamaForCausalLM", SMOLLM2),
    "SmolLM2-135M, prompt of 2,048, bfloat16": partial(
        prompt, "llama", "LlamaForCausalLM", SMOLLM2, dtype=torch.bfloat16
    ),
    "4 layers of Qwen3.5, prompt of 2,048": partial(
        prompt, "qwen3_5", "Qwen3_5ForCausalLM", QWEN3_5
    ),
    "nn.TransformerEncoder, training, 4 × 1,000": training_step,
    "MiniLM, 16 tokens": partial(encoder, MINILM, 1, 16),
}
ROWS = [
    Row(
        f"accelerate {name}", partial(side, build, True), {"untouched": partial(side, build, False)}
    )
    for name, build in _WORKS.items()
]
