"""Steps late in a long text, and a batch of unequal prompts. SmolLM2-360M in int8."""

import os
from functools import cache, partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from works import Row, Work

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
#: The variable that holds the path of a long text. The rows are left out without.
TEXT = "SHAKESPEARE"
TYPES: dict[str, dict[str, int]] = {
    "block-sparse": {},
    "local": {"local_context": 2048, "global_tokens": 4},
}
STEPS, UNEVEN = 16, [1200, 8, 10, 12, 14, 16, 18, 20]


@cache
def _loaded() -> tuple[Any, list[int]]:
    from transformers import AutoTokenizer

    from fast_transformers.models import LanguageModel

    text = Path(os.environ[TEXT]).read_text(encoding="utf-8")[:50_000]
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(text, verbose=False)
    return LanguageModel.from_pretrained(MODEL, quantize=True), tokens


def steps_after(length: int, name: str | None, *, exact: bool) -> Work:
    """The prompt is read once, and each run goes on from the one before."""
    from fast_transformers import swap_attention

    if exact:
        return list
    model, tokens = _loaded()
    if name is not None:
        swap_attention(model, name, **TYPES[name])
    stream = model.stream([tokens[:length]], 10**6, cache_dtype=torch.int8)
    return lambda: [torch.tensor(list(islice(stream, STEPS)))]


def uneven(together: bool, *, exact: bool) -> Work:
    if exact:
        return list
    model, tokens = _loaded()
    prompts = [tokens[sum(UNEVEN[:i]) :][:length] for i, length in enumerate(UNEVEN)]
    batches = [prompts] if together else [[prompt] for prompt in prompts]
    return lambda: [torch.tensor(model.generate(batch, 32)) for batch in batches]


ROWS = [
    *(
        Row(
            f"SmolLM2-360M, {STEPS} steps after 7,800, {name}",
            partial(steps_after, 7800, name),
            {"ours, full, after 16": partial(steps_after, 16, None)},
            same_result=False,
        )
        for name in TYPES
    ),
    Row(
        "SmolLM2-360M, an uneven batch, 32 tokens",
        partial(uneven, True),
        {"a loop over its prompts": partial(uneven, False)},
        same_result=False,  # Rounding may send a long continuation another way.
    ),
]
if TEXT not in os.environ or find_spec("transformers") is None:
    ROWS = []
