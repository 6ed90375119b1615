"""The loop that generates: read the prompts at once, then take a step for each new token."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .._layers.dense import project
from ..recurrent.transformers import RecurrentTransformerEncoder
from ..transformers import TransformerEncoder
from ..utils import to_recurrent
from ._sampling import Sampler

#: A token for each prompt, or None for one that has stopped.
Step: TypeAlias = list[int | None]
#: Yields the logits (N, vocab_size) of the next tokens, and is sent those that were chosen, (N,).
_Reader: TypeAlias = Generator[Tensor, Tensor, None]


class Decoder:
    """Generates for one model. It keeps the encoder's twin, which remembers how to step fast."""

    def __init__(self) -> None:
        self._encoder: TransformerEncoder | None = None
        self._twin: RecurrentTransformerEncoder | None = None

    # As a decorator, it gives the caller's grad mode back at each yield.
    @torch.no_grad()
    def steps(
        self, model: Any, prompts: list[Tensor], count: int, sampler: Sampler, stops: set[int]
    ) -> Iterator[Step]:
        if not prompts or not count:
            return
        device = next(model.parameters()).device
        reader = self._reader(model, [prompt.to(device) for prompt in prompts])
        running, tokens = [True] * len(prompts), None
        for _ in range(count):
            tokens = sampler(next(reader) if tokens is None else reader.send(tokens))
            step = [x if runs else None for x, runs in zip(tokens.tolist(), running, strict=True)]
            running = [x is not None and x not in stops for x in step]
            yield step
            if not any(running):
                return

    def _reader(self, model: Any, prompts: list[Tensor]) -> _Reader:
        if self._twin is None or self._encoder is not model.encoder:
            self._encoder, self._twin = model.encoder, twin_if_any(model.encoder)
        if self._twin is None:
            return _rereading(model, prompts)
        return _stepping(model.embedding, self._twin, model.head, prompts)


def _stepping(
    embedding: nn.Module, twin: RecurrentTransformerEncoder, head: nn.Module, prompts: list[Tensor]
) -> _Reader:
    tokens = pad_sequence(prompts, batch_first=True, padding_side="left")
    ones = [torch.ones_like(prompt, dtype=torch.bool) for prompt in prompts]
    real = pad_sequence(ones, batch_first=True, padding_side="left")
    with evaluating(embedding, head):
        outputs, state = twin.prefill(embedding(tokens), length_mask=real)
        logits = project(head, outputs[:, -1])
    del outputs
    while True:
        tokens = yield logits
        with evaluating(embedding, head):
            output, state = twin(embedding(tokens), state)
            logits = project(head, output)


def _rereading(model: nn.Module, texts: list[Tensor]) -> _Reader:
    """For a stack that cannot step. Each text goes alone, since its length may matter to it."""
    while True:
        with evaluating(model):
            logits = torch.cat([model(text[None])[:, -1] for text in texts])
        tokens = yield logits
        texts = [torch.cat(pair) for pair in zip(texts, tokens[:, None], strict=True)]


def twin_if_any(encoder: TransformerEncoder) -> RecurrentTransformerEncoder | None:
    try:
        return to_recurrent(encoder).eval()
    except TypeError:
        return None


@contextmanager
def evaluating(*modules: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Afterwards each part has the mode that it had."""
    training = [part for module in modules for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True
