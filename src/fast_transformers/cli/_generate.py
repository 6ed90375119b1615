"""`fast-transformers generate`: a language model's answer, as it is written."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..models import LanguageModel
from ._machine import backend_on, find_device
from ._terminal import BadArgument, Failure, harmless
from ._tokenizer import find_tokenizer


def run(
    model: str,
    prompt: str,
    system: str | None,
    raw: bool,
    seed: int | None,
    dtype: str | None,
    device: str,
    **sampling: Any,
) -> None:
    where = find_device(device)
    backend_on(where)  # It refuses a misspelt instruction set.
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed)
    if sampling["temperature"] is None:
        narrows = sampling["top_k"] is not None or sampling["top_p"] is not None
        sampling["temperature"] = 1.0 if narrows else 0.0
    try:
        loaded = LanguageModel.from_pretrained(model, getattr(torch, dtype) if dtype else None)
        tokenizer = find_tokenizer(model, loaded.vocab_size)
        tokens = tokenizer.encode(prompt, system, raw)
        if not tokens:
            raise BadArgument("PROMPT is empty, but this model needs a token to go on from")
        stops = {*loaded.stop_tokens, *tokenizer.stop_tokens}
        steps = loaded.to(where).stream(
            [tokens], stop_tokens=stops, generator=generator, **sampling
        )
    except (ImportError, OSError, ValueError) as error:
        raise Failure(" ".join(str(error).split())) from error
    try:
        times = _write((token for (token,) in steps), tokenizer, stops)
    except FloatingPointError as error:
        raise Failure(str(error)) from error
    print(_report(len(tokens), times), file=sys.stderr)


def _write(tokens: Iterable[Any], tokenizer: Any, stops: set[int]) -> list[float]:
    """Prints the text. Gives the time of the start, and that of each token."""
    times = [time.perf_counter()]

    def timed() -> Iterator[int]:
        for token in tokens:
            times.append(time.perf_counter())
            if token not in stops:
                yield token

    for piece in tokenizer.pieces(timed()):
        print(harmless(piece, kept="\n\t") if sys.stdout.isatty() else piece, end="", flush=True)
    print()
    return times


def _report(prompt_length: int, times: list[float]) -> str:
    """The first token comes of reading the prompt, and each later one of a step."""
    start, first, *later = times
    report = f"prompt: {prompt_length:,} tokens in {first - start:.2f} s; "
    if not later:
        return f"{report}generated: 1 token, {1 / (first - start):,.1f} tokens per second"
    speed = len(later) / (later[-1] - first)
    return f"{report}generated: {len(later) + 1:,} tokens, {speed:,.1f} tokens per second"
