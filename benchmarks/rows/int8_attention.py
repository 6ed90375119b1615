"""Attention in int8: alone, in a prompt, in an encoder and in steps. quality.py has its errors."""

import os
from functools import partial
from importlib.util import find_spec

import torch
from works import Row, Work, qkv_inputs, work_of

from .long_steps import MODEL, STEPS, TEXT, _loaded, steps_after

_LENGTH = 7800


def alone(causal: bool, int8: bool, *, exact: bool) -> Work:
    from fast_transformers.functional import softmax_attention

    return work_of(partial(softmax_attention, causal=causal, int8=int8), qkv_inputs())


def encoder(int8: bool, *, exact: bool) -> Work:
    from traffic import pretrained

    from fast_transformers import quantize

    if exact:
        return list
    quantize(model := pretrained("answerdotai/ModernBERT-base"), attention=int8)
    return work_of(lambda tokens: model(tokens)[0], [torch.arange(1000, 5096)[None]])


def prompt(int8: bool, *, exact: bool) -> Work:
    if exact:
        return list
    model, tokens = _loaded()
    options = {"cache_dtype": torch.int8 if int8 else None}
    lengths = iter([256])  # A short call warms it up as well as a long one.
    return lambda: [torch.tensor(model.generate([tokens[: next(lengths, _LENGTH)]], 1, **options))]


def llama_cpp_steps(*, exact: bool) -> Work:
    import llama_cpp_peer

    return list if exact else llama_cpp_peer.steps_after(MODEL, _loaded()[1][:_LENGTH], STEPS)


ROWS = [
    Row(
        "int8 attention alone, 4,096" + ", causal" * causal,
        partial(alone, causal, True),
        {"ours, float32": partial(alone, causal, False)},
        same_result=False,
    )
    for causal in (False, True)
]
if find_spec("transformers"):
    ROWS += [
        Row(
            "int8 attention, ModernBERT, 4,096",
            partial(encoder, True),
            {"ours, quantize alone": partial(encoder, False)},
            same_result=False,
        )
    ]
if find_spec("transformers") and TEXT in os.environ:
    ROWS += [
        Row(
            "int8 attention, SmolLM2-360M, a prompt of 7,800",
            partial(prompt, True),
            {"ours, float attention": partial(prompt, False)},
            same_result=False,
        ),
        Row(
            f"int8 attention, SmolLM2-360M, {STEPS} steps after 7,800",
            partial(steps_after, _LENGTH, None),
            {"ours, after 16": partial(steps_after, 16, None), "llama.cpp, Q8_0": llama_cpp_steps},
            same_result=False,
            every_peer=True,
        ),
    ]
