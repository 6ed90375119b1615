"""The loop that generates: read the prompts at once, then take a step for each new token."""

from collections.abc import Iterator
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._replay.steps import Guard
from .._support.torch_internals.tensors import version
from ._causality import check_causal
from ._prompt_cache import PromptCache
from ._readers import Reader, Rereader, Stepper
from ._sampling import Sampler
from ._stepping import stepping_twin

#: A token for each prompt, or None for one that has stopped.
Step: TypeAlias = list[int | None]


class Request(NamedTuple):
    prompts: list[Tensor]
    most_tokens: int
    sampler: Sampler
    stops: set[int]
    cache: PromptCache | None
    in_int8: bool  # The keys and values.


class Decoder:
    """Generates for a model as it is now. It keeps the twin, which remembers how to step fast."""

    def __init__(self, model: Any, base: type) -> None:
        check_causal(model.encoder, model._width)
        self.guard, self.twin = Guard(model), stepping_twin(model, base)
        self._identity = object()  # For a cache, which must not keep the model alive.

    def versions(self) -> list[int | None]:
        return list(map(version, self.guard.tensors))

    def readers(self, model: Any, texts: list[Tensor], request: Request) -> list[Reader]:
        """Together they read the texts, in order."""
        cache, options = request.cache, (request.sampler, request.in_int8)
        if self.twin is None:
            if cache is not None:
                cache.clear()
            return [Rereader(model, texts, request.sampler)]
        if cache is None:
            return [Stepper(self.twin, texts, *options)]
        kind = texts[0].device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        setting = self._identity, autocast, request.in_int8
        known = cache._open(model, setting, [text.tolist() for text in texts])
        return [Stepper(self.twin, [x], *options, y) for x, y in zip(texts, known, strict=True)]


def too_long(limit: int) -> str:
    return f"A text is longer than {limit:,} tokens, and the model has learned no later position."


def steps(model: Any, request: Request, watchful: bool) -> Iterator[Step]:
    """With `watchful`, a change to the model between two steps has the texts read again."""
    texts = [prompt.tolist() for prompt in request.prompts]
    device = next(iter(model._decoding().guard.weights or model.parameters())).device
    running, known = [True] * len(texts), None
    limit = model._position_limit
    for _ in range(request.most_tokens if texts else 0):
        if limit is not None and any(len(x) > limit for x in compress(texts, running)):
            raise ValueError(too_long(limit))
        # Around no yield: the caller keeps its own mode, and a dropped stream has nothing to undo.
        with torch.no_grad():
            if known is None or (watchful and known != _condition(model)):
                rows = [torch.tensor(text, device=device) for text in texts]
                readers = model._decoding().readers(model, rows, request)
                known = _condition(model)
            chosen = _next_tokens(readers, request.sampler.shares(len(texts), device))
        for text, token in zip(texts, chosen, strict=True):
            text.append(token)
        step = [x if runs else None for x, runs in zip(chosen, running, strict=True)]
        running = [x is not None and x not in request.stops for x in step]
        yield step
        if not any(running):
            return


def _condition(model: Any) -> tuple[Decoder, list[int | None]]:
    decoder = model._decoding()
    return decoder, decoder.versions()


def _next_tokens(readers: list[Reader], shares: Tensor | None) -> list[int]:
    """There is one reader for all the texts, or one for each."""
    parts = [shares] * len(readers) if shares is None or len(readers) == 1 else shares.split(1)
    return [x for reader, part in zip(readers, parts, strict=True) for x in reader.next(part)]
