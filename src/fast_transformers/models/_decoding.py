"""The loop that generates: read the prompts at once, then take a step for each new token."""

from collections.abc import Iterator
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._replay.steps import Guard
from .._support.int8_mark import is_marked, multiplying_caches
from .._support.torch_internals.tensors import version
from ._causality import check_causal
from ._prompt_cache import PromptCache
from ._readers import Reader, Rereader, Stepper
from ._sampling import Sampler
from ._stepping import stepping_twin

#: A token for each prompt, or None for one that has stopped.
Step: TypeAlias = list[int | None]
_MOST_KNOWN = 16  # Texts of a cache that step together. Each makes a recording longer.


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

    def readers(self, model: Any, texts: dict[int, Tensor], request: Request) -> list[Reader]:
        """Together they read the texts, which are given by their numbers."""
        cache, options = request.cache, (request.sampler, request.in_int8)
        if self.twin is None:
            if cache is not None:
                cache.clear()
            return [Rereader(model, texts, request.sampler)]
        if cache is None:
            return [Stepper(self.twin, texts, *options)]
        kind = next(iter(texts.values())).device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        setting = self._identity, autocast, request.in_int8
        opened = cache._open(model, setting, [text.tolist() for text in texts.values()])
        known, rows = dict(zip(texts, opened, strict=True)), list(texts.items())
        starts = range(0, len(rows), _MOST_KNOWN)
        return [
            Stepper(self.twin, dict(rows[i : i + _MOST_KNOWN]), *options, known) for i in starts
        ]


def too_long(limit: int) -> str:
    return f"A text is longer than {limit:,} tokens, and the model has learned no later position."


def steps(model: Any, request: Request, watchful: bool) -> Iterator[Step]:
    """With `watchful`, a change to the model between two steps has the texts read again."""
    texts = [prompt.tolist() for prompt in request.prompts]
    device = next(iter(model._decoding().guard.weights or model.parameters())).device
    running, known, has_stopped = [True] * len(texts), None, False
    limit = model._position_limit
    for _ in range(request.most_tokens if texts else 0):
        if limit is not None and any(len(x) > limit for x in compress(texts, running)):
            raise ValueError(too_long(limit))
        in_all_layers = request.in_int8 and not is_marked(model)  # Else each has its own mark.
        # Around no yield: the caller keeps its own mode, and a dropped stream has nothing to undo.
        with torch.no_grad(), multiplying_caches(in_all_layers):
            if known is None or (watchful and known != _condition(model)):
                rows = compress(enumerate(texts), running)
                tensors = {row: torch.tensor(text, device=device) for row, text in rows}
                readers = model._decoding().readers(model, tensors, request)
                known = _condition(model)
            elif has_stopped:
                for reader in readers:
                    reader.keep(running)
            # Texts that have stopped draw too, so that they change no other's tokens.
            chosen = _next_tokens(readers, request.sampler.shares(len(texts), device))
        step = [chosen[row] if runs else None for row, runs in enumerate(running)]
        for row in compress(range(len(texts)), running):
            texts[row].append(chosen[row])
        running = [x is not None and x not in request.stops for x in step]
        has_stopped = not request.stops.isdisjoint(step)
        yield step
        if not any(running):
            return


def _condition(model: Any) -> tuple[Decoder, list[int | None]]:
    decoder = model._decoding()
    return decoder, decoder.versions()


def _next_tokens(readers: list[Reader], shares: Tensor | None) -> dict[int, int]:
    """By the numbers of the texts."""
    chosen: dict[int, int] = {}
    for reader in readers:
        if rows := reader.rows:
            tokens = reader.next(None if shares is None else shares[rows])
            chosen.update(zip(rows, tokens, strict=True))
    return chosen
