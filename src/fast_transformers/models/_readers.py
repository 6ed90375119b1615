"""The two ways from some texts to their next tokens: recurrent steps, and a loop over forward."""

from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._layers.dense import embed, project
from .._replay.steps import replayed
from ..attention.full_attention import ExactSoftmax
from ..functional.int8 import cache_dtype, cache_rows
from ..functional.rotary import token_positions
from ..recurrent.states import LayerState
from ._evaluation import in_eval_mode
from ._prompt_cache import START, Place, Text
from ._sampling import Chooser, Sampler, listed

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
        self._choose = Chooser(sampler, texts)
        start, layers, output = START if known is None else known.last
        state: Any = [x and x.tensors for x in layers] or None
        tokens = pad_sequence(texts, batch_first=True, padding_side="left")
        ones = [torch.ones_like(text, dtype=torch.bool) for text in texts]
        real = pad_sequence(ones, batch_first=True, padding_side="left")
        if in_int8 and not start:
            state = _empty_int8_state(twin, tokens)
        positions = token_positions(tokens, real)
        length, marked = tokens.shape[1], () if known is None else known.wanted
        cuts = {*range(start, length, _PIECE), *(x for x in marked if x > start), length}
        for first, end in pairwise(sorted(cuts)):
            piece, places, mask = (x[:, first:end] for x in (tokens, positions, real))
            x = _placed(twin, twin.embedding(piece), _in_range(twin, places))
            output, state = twin.encoder.prefill(x, state, length_mask=mask)
            output = output[:, -1].clone()
            if known is not None:
                known.reach(Place(end, list(map(LayerState.after_prefill, state)), output))
        self._state, self._output = state, output
        self._chosen: Tensor | None = None
        self._positions = None if twin._position_limit is None else real.sum(1)

    def next(self, shares: Tensor | None) -> list[int]:
        if self._chosen is None:
            chosen = self._choose(project(self._twin.head, self._output), shares)
        else:
            options = self._sampler.options
            step = partial(_step, self._twin, self._sampler if options else None)
            given = [self._state, self._next_positions()]
            given += [shares] if options and shares is not None else []
            found = replayed(self._twin, step, self._chosen, given, options)
            result, (self._state, self._output) = found or step(self._chosen, given)
            chosen = result if options else self._choose(result, shares)
            if self._known is not None:
                self._known.step(self._state, self._output)
        tokens, self._chosen = listed(chosen), chosen
        if self._known is not None:
            self._known.tokens += tokens
        return tokens

    def _next_positions(self) -> list[Tensor]:
        """Nothing, for a model whose input does not depend on them."""
        if (positions := self._positions) is None:
            return []
        self._positions = positions + 1
        return [_in_range(self._twin, positions)]


def _in_range(model: Any, positions: Tensor) -> Tensor:
    """A text that has stopped goes on with its batch, unread, even past the last position."""
    limit = model._position_limit
    return positions if limit is None else positions.clamp(max=limit - 1)


def _placed(twin: Any, x: Tensor, positions: Tensor | None = None) -> Tensor:
    layer = twin._modules.get("input_layer")
    return x if layer is None else layer.embed(x, positions)


def _step(
    twin: Any, sampler: Sampler | None, tokens: Tensor, given: list[Any]
) -> tuple[Tensor, Any]:
    """From a token to the next, or without a sampler to its logits. A replay is one call."""
    output, state = twin.encoder(_placed(twin, embed(twin.embedding, tokens), *given[1]), given[0])
    logits = project(twin.head, output)
    return logits if sampler is None else sampler(logits, *given[2:]), [state, output]


def _empty_int8_state(twin: Any, tokens: Tensor) -> list[Any]:
    """Keys and values join a cache in its own dtype, so that even the prompt reads them rounded.

    Fixed tokens show which need 16 bits. So that depends on the model, and on no prompt or batch.
    """
    pairs = torch.arange(1, 13, device=tokens.device) * twin.embedding.num_embeddings // 13
    x = twin.embedding(pairs.view(-1, 2))
    _, samples = twin.encoder.prefill(_placed(twin, x, _in_range(twin, token_positions(x, None))))
    state: list[Any] = []
    for layer, entry in zip(twin.encoder.layers, samples, strict=True):
        inner = layer.attention.inner_attention
        if not isinstance(getattr(inner, "inner_attention", None) or inner, ExactSoftmax):
            state.append(None)
            continue
        empty = [x.new_zeros(len(tokens), *x.shape[1:]) for x in entry]
        cache = [cache_rows(empty[i][:, :, :0], cache_dtype(entry[i][:, :, -1])) for i in (0, 1)]
        state.append(cache + empty[2:])
    return state


class Rereader:
    """Each text goes through the forward alone, since its length may matter to the model."""

    def __init__(self, model: Any, texts: list[Tensor], sampler: Sampler) -> None:
        self._model, self._texts, self._choose = in_eval_mode(model), texts, Chooser(sampler, texts)

    def next(self, shares: Tensor | None) -> list[int]:
        texts = [x[None, : self._model._position_limit] for x in self._texts]  # See `_in_range`.
        chosen = self._choose(torch.cat([self._model(x)[:, -1] for x in texts]), shares)
        self._texts = [torch.cat(pair) for pair in zip(self._texts, chosen[:, None], strict=True)]
        return listed(chosen)
