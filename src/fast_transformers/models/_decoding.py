"""The loop that generates: read the prompts at once, then take a step for each new token."""

from collections.abc import Generator, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .._layers.dense import project
from .._replay.steps import Guard
from .._support.torch_internals.tensors import version
from ._causality import check_causal
from ._evaluation import in_eval_mode
from ._sampling import Sampler
from ._stepping import stepping_twin

#: A token for each prompt, or None for one that has stopped.
Step: TypeAlias = list[int | None]
#: Yields the logits (N, vocab_size) of the next tokens, and is sent those that were chosen, (N,).
_Reader: TypeAlias = Generator[Tensor, Tensor, None]


class Decoder:
    """Generates for a model as it is now. It keeps the twin, which remembers how to step fast."""

    def __init__(self, model: Any, base: type) -> None:
        check_causal(model.encoder, model._width)
        self.guard, self.twin = Guard(model), stepping_twin(model, base)

    def versions(self) -> list[int | None]:
        return list(map(version, self.guard.weights))


# As a decorator, it gives the caller's grad mode back at each yield.
@torch.no_grad()
def steps(
    model: Any, prompts: list[Tensor], count: int, sampler: Sampler, stops: set[int], watchful: bool
) -> Iterator[Step]:
    """With `watchful`, a change to the model between two steps has the texts read again."""
    if not prompts or not count:
        return
    device = next(model.parameters()).device
    running, chosen, known = [True] * len(prompts), list[Tensor](), None
    for _ in range(count):
        if known is None or (watchful and known != ((now := model._decoding()), now.versions())):
            decoder = model._decoding()
            texts = [
                torch.cat([x.to(device), *(t[i, None] for t in chosen)])
                for i, x in enumerate(prompts)
            ]
            reader = (
                _rereading(model, texts) if decoder.twin is None else _stepping(decoder.twin, texts)
            )
            logits, known = next(reader), (decoder, decoder.versions())
        else:
            logits = reader.send(chosen[-1])
        chosen.append(sampler(logits))
        step = [x if runs else None for x, runs in zip(chosen[-1].tolist(), running, strict=True)]
        running = [x is not None and x not in stops for x in step]
        yield step
        if not any(running):
            return


def _stepping(twin: Any, texts: list[Tensor]) -> _Reader:
    tokens = pad_sequence(texts, batch_first=True, padding_side="left")
    ones = [torch.ones_like(text, dtype=torch.bool) for text in texts]
    real = pad_sequence(ones, batch_first=True, padding_side="left")
    outputs, state = twin.encoder.prefill(twin.embedding(tokens), length_mask=real)
    output = outputs[:, -1].clone()
    del outputs
    while True:
        tokens = yield project(twin.head, output)
        output, state = twin.encoder(twin.embedding(tokens), state)


def _rereading(model: nn.Module, texts: list[Tensor]) -> _Reader:
    """A loop over the forward. Each text goes alone, since its length may matter to the model."""
    model = in_eval_mode(model)
    while True:
        tokens = yield torch.cat([model(text[None])[:, -1] for text in texts])
        texts = [torch.cat(pair) for pair in zip(texts, tokens[:, None], strict=True)]
