"""The time of a prompt and of a step against the length, for the types that suit long texts.

The model is SmolLM2-360M in int8. A prompt goes through its first layer alone. A step goes through
all of it, after a cache of random keys, with which heads share fewer blocks than on a real text.
"""

import argparse
import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from machine import in_turns, print_table
from rows.long_steps import MODEL, TYPES

from fast_transformers import swap_attention
from fast_transformers._support.int8_mark import multiplying_caches
from fast_transformers.functional.int8 import cache_rows, is_cache
from fast_transformers.models import LanguageModel
from fast_transformers.models._readers import Stepper
from fast_transformers.models._sampling import Sampler

LENGTHS = [16, 256, 1024, 1536, 2048, 4096, 8192, 16384, 32768]
STEPS = 4


def reader(model: Any, length: int, in_int8: bool) -> Stepper:
    tokens = torch.arange(length) % 1000
    return Stepper(model._decoding().twin, {0: tokens}, Sampler(0, None, None, None), in_int8)


def prompt(model: Any, length: int, in_int8: bool) -> Callable[[], Any]:
    reader(model, min(length, 2048), in_int8)
    return partial(reader, model, length, in_int8)


def steps(model: Any, length: int, in_int8: bool) -> Callable[[], Any]:
    stepper = reader(model, 16, in_int8)
    window = model.encoder.layers[0].attention.inner_attention.window()
    held = length if window is None else min(length, window[0] + 1)
    floats = torch.randn(2, 1, 5, held, 64)
    rows = {dtype: [cache_rows(x, dtype) for x in floats] for dtype in (torch.int8, torch.int16)}
    for entry in stepper._cohorts[0].state:
        for i, x in enumerate(entry):
            if i < 2:
                entry[i] = rows[x.dtype][i] if is_cache(x) else floats[i]  # A step copies them.
            elif x.dtype is torch.bool:
                entry[i] = torch.arange(length)[None, -held:] >= TYPES["local"]["global_tokens"]
            elif x.dtype is torch.int64:
                entry[i] = torch.full_like(x, length)

    def work() -> None:
        for _ in range(STEPS):
            stepper.next(None)

    work()
    return work


def line(length: int, make: Any, models: list[Any], args: argparse.Namespace) -> list[str]:
    def seconds(work: Callable[[], Any]) -> float:
        start = clock()
        work()
        return clock() - start

    clock = time.process_time if args.threads == 1 else time.perf_counter
    rounds = 1 if make is prompt and length > 8192 else 9
    with multiplying_caches(not args.float_cache):  # As `generate` does.
        timers = [partial(seconds, make(model, length, not args.float_cache)) for model in models]
        times = [x / (STEPS if make is steps else 1) for x in in_turns(timers, rounds, patience=1)]
    ratios = [f"{times[0] / x:.2f}×" for x in times[1:]]
    return [f"{length:,}", *(f"{x * 1e3:,.1f}" for x in times), *ratios]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=LENGTHS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--float-cache", action="store_true", help="instead of int8")
    parser.add_argument("--only", choices=["prompt", "steps"])
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    full = LanguageModel.from_pretrained(MODEL, quantize=True)
    models = [full, *(swap_attention(deepcopy(full), x, **TYPES[x]) for x in TYPES)]
    columns = ["Tokens", "full", *TYPES, *(f"full / {name}" for name in TYPES)]
    if args.only != "prompt":
        measure = partial(line, make=steps, models=models, args=args)
        print_table("A step, ms", columns, measure, args.lengths)
    if args.only != "steps":
        for model in models:
            del model.encoder.layers[1:]
        measure = partial(line, make=prompt, models=models, args=args)
        print_table("A prompt through one layer, ms", columns, measure, args.lengths)


if __name__ == "__main__":
    main()
