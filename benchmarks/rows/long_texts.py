"""What makes a long text cheaper. quality.py times the types in a whole model."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from works import SMOLLM2, Row, Work, qkv_inputs, work_of


def alone(name: str, *, exact: bool) -> Work:
    """A short text gives both types the same result."""
    from fast_transformers.builders import AttentionBuilder
    from fast_transformers.masking import TriangularCausalMask

    attention, length = AttentionBuilder().get(name).eval(), 1024 if exact else 32768
    return work_of(lambda *qkv: attention(*qkv, TriangularCausalMask(length)), qkv_inputs(length))


def _loaded(count: int) -> tuple[Any, list[int]]:
    from transformers import AutoTokenizer

    from fast_transformers.models import LanguageModel

    text = ", ".join(map(str, range(count // 2)))
    tokens = AutoTokenizer.from_pretrained(SMOLLM2).encode(text, verbose=False)[:count]
    return LanguageModel.from_pretrained(SMOLLM2), tokens


def third_turn(cached: bool, *, exact: bool) -> Work:
    from fast_transformers.models import PromptCache

    (model, tokens), cache = _loaded(2100), PromptCache() if cached else None
    for length in (1000, 2000) if cached else ():
        model.generate([tokens[:length]], 1, cache=cache)

    def first_token() -> list[torch.Tensor]:
        tokens[2000] ^= 1  # So that the turn is new each time.
        return [torch.tensor(model.generate([tokens[:2030]], 1, cache=cache))]

    return first_token


def loss(fused: bool, *, exact: bool) -> Work:
    """Forward and backward, with no layers and a frozen embedding, which leaves the head."""
    model, tokens = _loaded(256 if exact else 4096)
    tokens = torch.tensor([tokens])
    del model.encoder.layers[:]
    model.embedding.weight = torch.nn.Parameter(model.embedding.weight.detach(), False)

    def step() -> list[torch.Tensor]:
        value = model.loss(tokens) if fused else cross_entropy(model(tokens)[0, :-1], tokens[0, 1:])
        weights = [x for x in model.parameters() if x.requires_grad]
        return [
            value.detach(),
            torch.stack([x.norm() for x in torch.autograd.grad(value, weights)]),
        ]

    return step


ROWS = [
    Row(
        "block-sparse, 32,768, causal",
        partial(alone, "block-sparse"),
        {"ours, full": partial(alone, "full")},
    )
]
if find_spec("transformers"):
    ROWS += [
        Row(
            "SmolLM2, a turn of 30 after 2,000",
            partial(third_turn, True),
            {"ours, no cache": partial(third_turn, False)},
        ),
        Row(
            "SmolLM2's head, loss of 4,096, training",
            partial(loss, True),
            {"cross entropy": partial(loss, False)},
        ),
    ]
