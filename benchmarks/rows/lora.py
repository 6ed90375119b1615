"""A step of fine-tuning with PEFT: forward, loss, backward and AdamW. See quality.py too."""

from functools import partial
from importlib.util import find_spec

import torch
from lora import SMOLLM2_360M, TOKENS, adapted, optimizer_for, step
from works import Row, Work


def lora_step(precision: str, *, exact: bool) -> Work:
    if exact:
        return list
    from transformers import AutoTokenizer

    text = " ".join(f"Line {i + 1} of the list comes after line {i}." for i in range(TOKENS // 4))
    tokens = torch.tensor([AutoTokenizer.from_pretrained(SMOLLM2_360M).encode(text)[:TOKENS]])
    model = adapted(SMOLLM2_360M, precision)
    optimizer = optimizer_for(model)
    return lambda: [step(model, optimizer, tokens)]


_ROWS = [
    Row(
        f"LoRA step in int8, SmolLM2-360M, {TOKENS} tokens",
        partial(lora_step, "int8"),
        {f"untouched, {x}": partial(lora_step, x) for x in ("float32", "bfloat16")},
        same_result=False,
        every_peer=True,
    )
]
ROWS = _ROWS if find_spec("peft") else []
