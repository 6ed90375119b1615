"""What the commands on a language model share: loading it, and streaming an answer."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from .._accelerate.int8_attention import mark_attention
from ..models import LanguageModel, PromptCache
from ._machine import backend_on, find_device
from ._settings import Settings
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


def load(
    model: str, dtype: str | None, device: str, quantize: bool, quantize_attention: bool
) -> tuple[LanguageModel, Any]:
    """The model and its tokenizer."""
    where = find_device(device)
    backend_on(where)  # It refuses a misspelt instruction set.
    with as_failures():
        kind = getattr(torch, dtype) if dtype else None
        loaded = LanguageModel.from_pretrained(model, kind, quantize=quantize or quantize_attention)
        if quantize_attention:
            mark_attention(loaded)
        return loaded.to(where), find_tokenizer(model, loaded.vocab_size)


class Answer(NamedTuple):
    text: str
    length: int  # In tokens.
    is_whole: bool  # It ended with a stop token.


class Speaker:
    """Prints a model's text as it is written, and then its speed on standard error."""

    def __init__(
        self,
        model: str,
        dtype: str | None,
        device: str,
        quantize: bool,
        quantize_attention: bool,
        seed: int | None,
        no_generation_config: bool,
        cache: PromptCache | None = None,
        **flags: Any,
    ) -> None:
        self._model, self.tokenizer = load(model, dtype, device, quantize, quantize_attention)
        generator = torch.Generator()
        generator.manual_seed(generator.seed() if seed is None else seed)
        self._stops = {*self._model.stop_tokens, *self.tokenizer.stop_tokens}
        self._options: Any = {"generator": generator, "stop_tokens": self._stops, "cache": cache}
        config = None if no_generation_config else self._model.generation_config
        with as_failures():
            self._settings = Settings(config or {}, **flags)
        self._options |= self._settings.sampling

    def answer(self, prompt: list[int], continues: bool = False) -> Answer:
        """With `continues`, the new text is the rest of the prompt's, and not one of its own."""
        if not prompt:
            raise BadArgument("PROMPT is empty, but this model needs a token to go on from")
        with as_failures():
            most = self._settings.most_tokens(len(prompt))
            if (limit := self._model._position_limit) is not None:
                most = min(most, max(limit + 1 - len(prompt), 1))
            steps = self._model.stream([prompt], max_new_tokens=most, **self._options)
        times, text, tokens = [time.perf_counter()], "", []

        def timed() -> Iterator[Any]:
            with as_failures():
                for (token,) in steps:
                    times.append(time.perf_counter())
                    tokens.append(token)
                    if token not in self._stops:
                        yield token

        for piece in self.tokenizer.pieces(timed(), prompt if continues else []):
            print(
                harmless(piece, kept="\n\t") if sys.stdout.isatty() else piece, end="", flush=True
            )
            text += piece
        print()
        print(_report(len(prompt), times), file=sys.stderr)
        return Answer(text, len(tokens), tokens[-1] in self._stops)


def _report(prompt_length: int, times: list[float]) -> str:
    """The first token comes of reading the prompt, and each later one of a step."""
    start, first, *later = times
    report = f"prompt: {prompt_length:,} tokens in {first - start:.2f} s; "
    if not later:
        return f"{report}generated: 1 token, {1 / (first - start):,.1f} tokens per second"
    speed = len(later) / (later[-1] - first)
    return f"{report}generated: {len(later) + 1:,} tokens, {speed:,.1f} tokens per second"
