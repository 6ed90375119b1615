"""SmolLM2-135M at batch 1. The first run downloads it."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from llama_cpp_peer import greedy_generator
from works import Row, Work

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT_PROMPT, NEW_TOKENS, LONG_PROMPT = 12, 32, 2048
Generate = Callable[[list[int], int], list[int]]


def _ours(dtype: torch.dtype) -> Generate:
    from fast_transformers.models import LanguageModel

    model = LanguageModel.from_pretrained(MODEL, dtype)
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


def _llama_cpp(dtype: torch.dtype) -> Generate:
    return greedy_generator(_their_model(dtype))


def _counting(
    load: Callable[..., Generate], dtype: torch.dtype, length: int, count: int, *, exact: bool
) -> Work:
    """Goes on from "1, 2, 3, ...", which leaves so little doubt that rounding changes no token."""
    from transformers import AutoTokenizer

    text = ", ".join(map(str, range(1, length // 2)))
    prompt, generate = AutoTokenizer.from_pretrained(MODEL).encode(text)[:length], load(dtype)
    # As bits, so that no tolerance can take one token for another.
    return lambda: [torch.tensor(generate(prompt, count))[:, None] >> torch.arange(16) & 1]


def _reading(dtype: torch.dtype, *, exact: bool) -> Work:
    """All threads sum the bytes of the weights, in one block, once for each new token."""
    size = sum(x.nbytes for x in _their_model(dtype).parameters())
    block = torch.ones(size // 4)
    return lambda: [block.sum() for _ in range(1 if exact else NEW_TOKENS)]


def _decoding_rows(dtype: torch.dtype) -> list[Row]:
    name = f"SmolLM2, {NEW_TOKENS} tokens, {str(dtype).removeprefix('torch.')}"
    ours, transformers, llama_cpp = (
        partial(_counting, load, dtype, SHORT_PROMPT, NEW_TOKENS)
        for load in (_ours, _transformers, _llama_cpp)
    )
    reading = {"reading the weights": partial(_reading, dtype)}
    return [
        Row(name, ours, {"transformers": transformers}),
        Row(f"{name}, against llama.cpp", ours, {"llama.cpp": llama_cpp}),
        Row(f"{name}, against memory", ours, reading, same_result=False),
    ]


def _prompt_row() -> Row:
    ours, theirs = (
        partial(_counting, load, torch.float32, LONG_PROMPT, 1)
        for load in (_ours, partial(_transformers, accelerated=True))
    )
    return Row(f"SmolLM2, a prompt of {LONG_PROMPT:,}", ours, {"transformers, accelerated": theirs})


ROWS = [*_decoding_rows(torch.float32), *_decoding_rows(torch.bfloat16), _prompt_row()]
if find_spec("transformers") is None:  # Our side needs it too. `make peers` installs it.
    ROWS = []
