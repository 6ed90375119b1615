"""The two ways from some texts to their next tokens: recurrent steps, and a loop over forward."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._layers.dense import embed, project
from .._replay.steps import replayed
from ..attention.full_attention import ExactSoftmax
from ..functional.int8 import cache_dtype, cache_rows, fixed_tokens
from ..functional.rotary import token_positions
from ..recurrent.cohorts import Cohorts, Packed
from ..recurrent.states import LayerState, reordered
from ._evaluation import in_eval_mode
from ._prompt_cache import START, Place, Text
from ._sampling import Chooser, Sampler, listed

_PIECE = 8192  # Tokens of a prompt that are read at once, which bounds the activations.
_SLACK = 32  # Positions of padding that cost less than a cohort of its own.
_IDLE_SHARE = 1 / 8  # Of a cohort's texts: once so many have stopped, they are dropped.


class Reader(Protocol):
    rows: list[int]  # The numbers of the texts that it goes on with, in its own order.

    def next(self, shares: Tensor | None) -> list[int]:
        """Adds a token to each text. `shares` are the sampler's random numbers for them."""

    def keep(self, running: list[bool]) -> None:
        """Lets go of texts that have stopped. `running` is by their numbers."""


@dataclass
class _Cohort:
    """Texts of similar length, which share a state. `known` is for a lone text of a cache."""

    rows: list[int]
    known: Text | None
    state: Any = None


def _similar(texts: dict[int, Tensor]) -> list[list[int]]:
    """Their numbers, in groups. None lacks more of its longest than a quarter and some slack."""
    groups: list[list[int]] = []
    for row in sorted(texts, key=lambda row: -len(texts[row])):
        if not groups or len(texts[row]) + _SLACK < 0.75 * len(texts[groups[-1][0]]):
            groups.append([])
        groups[-1].append(row)
    return groups


class Stepper:
    """Runs a model's recurrent twin. With `known`, it goes on from those texts, and keeps them up.

    A step reads the weights once for all the texts, and attends cohort by cohort.
    """

    def __init__(
        self,
        twin: Any,
        texts: dict[int, Tensor],
        sampler: Sampler,
        in_int8: bool,
        known: dict[int, Text] | None = None,
    ) -> None:
        self._twin, self._sampler = twin, sampler
        groups = _similar(texts) if known is None else [[row] for row in texts]
        self._cohorts = [_Cohort(rows, known[rows[0]] if known else None) for rows in groups]
        self.rows = [row for rows in groups for row in rows]
        ordered = [texts[row] for row in self.rows]
        self._choose = Chooser(sampler, ordered)
        self._chosen: Tensor | None = None
        lengths = ordered[0].new_tensor(list(map(len, ordered)))
        self._positions = None if twin._position_limit is None else lengths
        empty = None
        if in_int8 and not all(x.known and x.known.last.length for x in self._cohorts):
            empty = _empty_int8_state(twin, lengths)
        self._output = torch.cat([self._read(x, texts, empty) for x in self._cohorts])

    def _read(self, cohort: _Cohort, texts: dict[int, Tensor], empty: Any) -> Tensor:
        """Sets the cohort's state, and returns its last outputs."""
        twin, known, own = self._twin, cohort.known, [texts[row] for row in cohort.rows]
        start, layers, output = START if known is None else known.last
        state: Any = [x and x.tensors for x in layers] or None
        if empty is not None and not start:
            state = [entry and [x[: len(own)] for x in entry] for entry in empty]
        tokens = pad_sequence(own, batch_first=True, padding_side="left")
        ones = [torch.ones_like(text, dtype=torch.bool) for text in own]
        real = pad_sequence(ones, batch_first=True, padding_side="left")
        positions = token_positions(tokens, real)
        length, marked = tokens.shape[1], () if known is None else known.wanted
        cuts = {*range(start, length, _PIECE), *(x for x in marked if x > start), length}
        for first, end in pairwise(sorted(cuts)):
            output, state = _prefill(
                twin, state, *(x[:, first:end] for x in (tokens, positions, real))
            )
            if known is not None:
                known.reach(Place(end, list(map(LayerState.after_prefill, state)), output))
        cohort.state = state
        return output  # type: ignore[no-any-return]

    def next(self, shares: Tensor | None) -> list[int]:
        if self._chosen is None:
            chosen = self._choose(project(self._twin.head, self._output), shares)
        else:
            options, sizes = self._sampler.options, [len(x.rows) for x in self._cohorts]
            step = partial(_step, self._twin, self._sampler if options else None, sizes)
            given: list[Any] = [[x.state for x in self._cohorts], self._next_positions()]
            given += [shares] if options and shares is not None else []
            found = replayed(self._twin, step, self._chosen, given, (options, *sizes))
            result, (states, output) = found or step(self._chosen, given)
            chosen = result if options else self._choose(result, shares)
            for i, (cohort, state) in enumerate(zip(self._cohorts, states, strict=True)):
                cohort.state = state
                if cohort.known is not None:
                    cohort.known.step(state, output[i : i + 1])
        tokens, self._chosen = listed(chosen), chosen
        for cohort, token in zip(self._cohorts, tokens, strict=False):
            if cohort.known is not None:
                cohort.known.tokens.append(token)
        return tokens

    def keep(self, running: list[bool]) -> None:
        """A smaller cohort takes a copy of its state and a new recording. So a large one waits."""
        for cohort in self._cohorts:
            kept = [i for i, row in enumerate(cohort.rows) if running[row]]
            if len(kept) <= len(cohort.rows) * (1 - _IDLE_SHARE):
                cohort.rows, places = [cohort.rows[i] for i in kept], torch.tensor(kept)
                for i, entry in enumerate(cohort.state if kept else ()):  # Old ones go one by one.
                    cohort.state[i] = [reordered(x, places) for x in entry]
        self._cohorts = [x for x in self._cohorts if x.rows]
        before, self.rows = self.rows, [row for x in self._cohorts for row in x.rows]
        if self._chosen is not None and self.rows and self.rows != before:
            places = self._chosen.new_tensor(list(map(before.index, self.rows)))
            self._choose.keep(places)
            self._chosen = self._chosen[places]
            self._positions = None if self._positions is None else self._positions[places]

    def _next_positions(self) -> list[Tensor]:
        """Nothing, for a model whose input does not depend on them."""
        if (positions := self._positions) is None:
            return []
        self._positions = positions + 1
        return [_in_range(self._twin, positions)]


def _in_range(model: Any, positions: Tensor) -> Tensor:
    """A text that has stopped may go on with its cohort, unread, even past the last position."""
    limit = model._position_limit
    return positions if limit is None else positions.clamp(max=limit - 1)


def _placed(twin: Any, x: Tensor, positions: Tensor | None = None) -> Tensor:
    layer = twin._modules.get("input_layer")
    return x if layer is None else layer.embed(x, positions)


def _prefill(
    twin: Any, state: Any, tokens: Tensor, positions: Tensor, real: Tensor
) -> tuple[Tensor, Any]:
    """The last outputs and the state after (N, L) tokens, of which only the real ones are read."""
    if has_padding := not real.all():
        tokens, positions = tokens[real][None], positions[real][None]
        state = [Packed(real, x) for x in state or [None] * len(twin.encoder.layers)]
    x = _placed(twin, twin.embedding(tokens), _in_range(twin, positions))
    output, state = twin.encoder.prefill(x, state)
    return output[0, real.sum(1).cumsum(0) - 1] if has_padding else output[:, -1].clone(), state


def _step(
    twin: Any, sampler: Sampler | None, sizes: list[int], tokens: Tensor, given: list[Any]
) -> tuple[Tensor, Any]:
    """From a token to the next, or without a sampler to its logits. A replay is one call.

    `given` starts with a state for each cohort.
    """
    x, states = _placed(twin, embed(twin.embedding, tokens), *given[1]), given[0]
    if len(states) == 1:
        output, state = twin.encoder(x, states[0])
        states = [state]
    else:
        layers = [Cohorts(sizes, list(entries)) for entries in zip(*states, strict=True)]
        output, layers = twin.encoder(x, layers)
        states = [[layer.states[i] for layer in layers] for i in range(len(sizes))]
    logits = project(twin.head, output)
    return logits if sampler is None else sampler(logits, *given[2:]), [states, output]


def _empty_int8_state(twin: Any, tokens: Tensor) -> list[Any]:
    """Keys and values join a cache in its own dtype, so that even the prompt reads them rounded.

    Fixed tokens show which need 16 bits. So that depends on the model, and on no prompt or batch.
    """
    pairs = fixed_tokens(twin.embedding.num_embeddings, tokens.device)
    x = twin.embedding(pairs)
    _, samples = twin.encoder.prefill(_placed(twin, x, _in_range(twin, token_positions(x, None))))
    state: list[Any] = []
    for layer, entry in zip(twin.encoder.layers, samples, strict=True):
        inner = layer.attention.inner_attention
        if not isinstance(getattr(inner, "inner_attention", None) or inner, ExactSoftmax):
            state.append(None)
            continue
        empty = [x.new_zeros(len(tokens), *x.shape[1:]) for x in entry]
        cache = [cache_rows(empty[i][:, :, :0], cache_dtype(entry[i][:, :, -1])) for i in (0, 1)]
        state.append(cache + [x[:, :0] if x.dtype is torch.bool else x for x in empty[2:]])
    return state


class Rereader:
    """Each text goes through the forward alone, since its length may matter to the model."""

    def __init__(self, model: Any, texts: dict[int, Tensor], sampler: Sampler) -> None:
        self.rows, self._texts = list(texts), list(texts.values())
        self._model, self._choose = in_eval_mode(model), Chooser(sampler, self._texts)

    def keep(self, running: list[bool]) -> None:
        kept = [i for i, row in enumerate(self.rows) if running[row]]
        self._choose.keep(torch.tensor(kept, dtype=torch.int64))
        self.rows, self._texts = [self.rows[i] for i in kept], [self._texts[i] for i in kept]

    def next(self, shares: Tensor | None) -> list[int]:
        chosen = self._choose(torch.cat([self._model(x[None])[:, -1] for x in self._texts]), shares)
        self._texts = [torch.cat(pair) for pair in zip(self._texts, chosen[:, None], strict=True)]
        return listed(chosen)
