"""SmolLM2-135M at batch 1. The first run downloads it."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from llama_cpp_peer import greedy_generator
from works import SMOLLM2 as MODEL
from works import Row, Work

SHORT_PROMPT, NEW_TOKENS = 12, 32
Generate = Callable[[list[int], int], list[int]]


def _ours(dtype: torch.dtype, quantize: bool = False) -> Generate:
    from fast_transformers.models import LanguageModel

    model = LanguageModel.from_pretrained(MODEL, dtype, quantize=quantize)
    return lambda prompt, count: model.generate([prompt], count)[0]


def _their_model(dtype: torch.dtype) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)


def _transformers(dtype: torch.dtype, accelerated: bool = False) -> Generate:
    model = _their_model(dtype)
    model.generation_config.eos_token_id = None
    if accelerated:
        from fast_transformers import accelerate

        accelerate(model)

    def generate(prompt: list[int], count: int) -> list[int]:
        tokens = torch.tensor([prompt])
        text = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count)
        return text[0, len(prompt) :].tolist()

    return generate


def _llama_cpp(dtype: torch.dtype, q8_0: bool = False) -> Generate:
    return greedy_generator(_their_model(dtype), q8_0)


def _counting(
    load: Callable[..., Generate], dtype: torch.dtype, length: int, count: int, *, exact: bool
) -> Work:
    """Goes on from "1, 2, 3, ...", which leaves so little doubt that rounding changes no token."""
    from transformers import AutoTokenizer

    text = ", ".join(map(str, range(1, length // 2)))
    prompt, generate = AutoTokenizer.from_pretrained(MODEL).encode(text)[:length], load(dtype)
    # As bits, so that no tolerance can take one token for another.
    return lambda: [torch.tensor(generate(prompt, count))[:, None] >> torch.arange(16) & 1]


def _decoding_row(dtype: torch.dtype) -> Row:
    ours, transformers, llama_cpp = (
        partial(_counting, load, dtype, SHORT_PROMPT, NEW_TOKENS)
        for load in (_ours, _transformers, _llama_cpp)
    )
    name = f"SmolLM2, {NEW_TOKENS} tokens, {str(dtype).removeprefix('torch.')}"
    return Row(name, ours, {"transformers": transformers, "llama.cpp": llama_cpp}, every_peer=True)


def _row(name: str, length: int, count: int, ours: Any, peers: dict[str, Any]) -> Row:
    def side(load: Any) -> Any:
        return partial(_counting, load, torch.float32, length, count)

    return Row(name, side(ours), {x: side(load) for x, load in peers.items()}, every_peer=True)


_accelerated, _int8 = partial(_transformers, accelerated=True), partial(_ours, quantize=True)
_INT8_PEERS = {"llama.cpp, Q8_0": partial(_llama_cpp, q8_0=True), "ours, float32": _ours}
ROWS = [
    _decoding_row(torch.float32),
    _decoding_row(torch.bfloat16),
    _row("SmolLM2, a prompt of 2,048", 2048, 1, _ours, {"transformers, accelerated": _accelerated}),
    _row(
        "accelerate SmolLM2's generate, 32 tokens",
        SHORT_PROMPT,
        NEW_TOKENS,
        _accelerated,
        {"untouched": _transformers},
    ),
    _row("int8 SmolLM2, a prompt of 512", 512, 1, _int8, _INT8_PEERS),
    _row("int8 SmolLM2, 32 tokens", SHORT_PROMPT, NEW_TOKENS, _int8, _INT8_PEERS),
]
if find_spec("transformers") is None:  # Our side needs it too. `make peers` installs it.
    ROWS = []
