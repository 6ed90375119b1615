"""The two ways from some texts to their next tokens: recurrent steps, and a loop over forward."""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .._layers.dense import embed, project
from .._replay.steps import replayed
from ..attention.full_attention import ExactSoftmax
from ..functional.int8 import cache_rows
from ._evaluation import in_eval_mode
from ._prompt_cache import Place, Text
from ._sampling import Sampler, listed

_PIECE = 8192  # Tokens of a prompt that are read at once, which bounds the activations.


class Reader(Protocol):
    def next(self, shares: Tensor | None) -> list[int]:
        """Adds a token to each text. `shares` are the sampler's random numbers for them."""


class Stepper:
    """Runs a model's recurrent twin. With `known`, it goes on from that text, and keeps it up."""

    def __init__(
        self,
        twin: Any,
        texts: list[Tensor],
        sampler: Sampler,
        in_int8: bool,
        known: Text | None = None,
    ) -> None:
        self._twin, self._sampler, self._known = twin, sampler, known
        start, state, output = Place(0, None, None) if known is None else known.last
        tokens = pad_sequence(texts, batch_first=True, padding_side="left")
        ones = [torch.ones_like(text, dtype=torch.bool) for text in texts]
        real = pad_sequence(ones, batch_first=True, padding_side="left")
        if in_int8 and not start:
            state = _empty_int8_state(twin, tokens)
        for first in range(start, tokens.shape[1], _PIECE):
            piece, mask = (x[:, first : first + _PIECE] for x in (tokens, real))
            output, state = twin.encoder.prefill(twin.embedding(piece), state, length_mask=mask)
            output = output[:, -1].clone()
        self._place = Place(tokens.shape[1], state, output)
        self._chosen: Tensor | None = None
        if known is not None:
            known.last = self._place
            known.mark()

    def next(self, shares: Tensor | None) -> list[int]:
        length, state, output = self._place
        if self._chosen is None:
            chosen = self._sampler(project(self._twin.head, output), shares)
        else:
            step, given = (
                partial(_step, self._twin, self._sampler),
                [state, *([] if shares is None else [shares])],
            )
            found = replayed(self._twin, step, self._chosen, given, self._sampler.options)
            chosen, (state, output) = found or step(self._chosen, given)
            self._place = Place(length + 1, state, output)
        tokens, self._chosen = listed(chosen), chosen
        if self._known is not None:
            self._known.last = self._place
            self._known.tokens += tokens
        return tokens


def _step(twin: Any, sampler: Sampler, tokens: Tensor, given: list[Any]) -> tuple[Tensor, Any]:
    """From a token to the next. A replay does all of it in one call."""
    output, state = twin.encoder(embed(twin.embedding, tokens), given[0])
    return sampler(project(twin.head, output), *given[1:]), [state, output]


def _empty_int8_state(twin: Any, tokens: Tensor) -> list[Any]:
    """Keys and values join a cache in its own dtype, so that even the prompt reads them rounded."""
    _, state = twin.encoder.prefill(twin.embedding(tokens[:, :0]))
    for layer, entry in zip(twin.encoder.layers, state, strict=True):
        inner = layer.attention.inner_attention
        if isinstance(getattr(inner, "inner_attention", None) or inner, ExactSoftmax):
            entry[:2] = map(cache_rows, entry[:2])
    return state  # type: ignore[no-any-return]


class Rereader:
    """Each text goes through the forward alone, since its length may matter to the model."""

    def __init__(self, model: nn.Module, texts: list[Tensor], sampler: Sampler) -> None:
        self._model, self._texts, self._sampler = in_eval_mode(model), texts, sampler

    def next(self, shares: Tensor | None) -> list[int]:
        chosen = self._sampler(
            torch.cat([self._model(x[None])[:, -1] for x in self._texts]), shares
        )
        self._texts = [torch.cat(pair) for pair in zip(self._texts, chosen[:, None], strict=True)]
        return listed(chosen)
