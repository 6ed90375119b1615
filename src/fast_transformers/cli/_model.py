"""What the commands on a language model share: loading it, and streaming an answer."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..models import LanguageModel
from ._machine import backend_on, find_device
from ._terminal import BadArgument, Failure, harmless
from ._tokenizer import find_tokenizer


@contextmanager
def as_failures() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (ImportError, OSError, ValueError, FloatingPointError) as error:
        raise Failure(" ".join(str(error).split())) from error


def load(model: str, dtype: str | None, device: str, quantize: bool) -> tuple[LanguageModel, Any]:
    """The model and its tokenizer."""
    where = find_device(device)
    backend_on(where)  # It refuses a misspelt instruction set.
    with as_failures():
        kind = getattr(torch, dtype) if dtype else None
        loaded = LanguageModel.from_pretrained(model, kind, quantize=quantize)
        return loaded.to(where), find_tokenizer(model, loaded.vocab_size)


class Speaker:
    """Prints a model's text as it is written, and then its speed on standard error."""

    def __init__(
        self,
        model: str,
        dtype: str | None,
        device: str,
        quantize: bool,
        seed: int | None,
        **sampling: Any,
    ) -> None:
        self._model, self.tokenizer = load(model, dtype, device, quantize)
        generator = torch.Generator()
        generator.manual_seed(generator.seed() if seed is None else seed)
        if sampling["temperature"] is None:
            narrows = sampling["top_k"] is not None or sampling["top_p"] is not None
            sampling["temperature"] = 1.0 if narrows else 0.0
        self._stops = {*self._model.stop_tokens, *self.tokenizer.stop_tokens}
        self._options: Any = sampling | {"generator": generator, "stop_tokens": self._stops}

    def answer(self, prompt: list[int]) -> str:
        if not prompt:
            raise BadArgument("PROMPT is empty, but this model needs a token to go on from")
        with as_failures():
            steps = self._model.stream([prompt], **self._options)
        times, text = [time.perf_counter()], ""

        def timed() -> Iterator[Any]:
            with as_failures():
                for (token,) in steps:
                    times.append(time.perf_counter())
                    if token not in self._stops:
                        yield token

        for piece in self.tokenizer.pieces(timed()):
            print(
                harmless(piece, kept="\n\t") if sys.stdout.isatty() else piece, end="", flush=True
            )
            text += piece
        print()
        print(_report(len(prompt), times), file=sys.stderr)
        return text


def _report(prompt_length: int, times: list[float]) -> str:
    """The first token comes of reading the prompt, and each later one of a step."""
    start, first, *later = times
    report = f"prompt: {prompt_length:,} tokens in {first - start:.2f} s; "
    if not later:
        return f"{report}generated: 1 token, {1 / (first - start):,.1f} tokens per second"
    speed = len(later) / (later[-1] - first)
    return f"{report}generated: {len(later) + 1:,} tokens, {speed:,.1f} tokens per second"
