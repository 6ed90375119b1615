"""A causal counterpart's calls that have or want a cache. A step is one native call."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from ..._families.body import Body
from ..._replay.steps import Steps, may_replay
from ..._support.torch_internals.tensors import ordinary, recorded
from ...attention.full_attention import ExactSoftmax
from ...recurrent.stored import Reading, Shape, StoredKeys
from ...utils import to_recurrent
from ._cache import Unfit, grouped
from ._memory import remembered

_MOST_TOKENS = 16  # Of a step that is recorded. Each count of tokens has a recording of its own.
_MOST_FIRST_TOKENS = 4  # Prompts differ in length, but the tokens that start a decoder do not.
_decoders: "WeakKeyDictionary[Body, _Decoder]" = WeakKeyDictionary()


def decode(
    module: Any,
    body: Body,
    inputs: Tensor,
    real: Tensor | None,
    *,
    positions: Tensor | None,
    types: Tensor | None,
    memory: Tensor | None,
    memory_real: Tensor | None,
    cache: Any,
) -> tuple[Tensor, Any] | str:
    """The last state of the tokens that follow those in `cache`, and the cache with them.

    The arguments are those of a Body, but `real` covers the cached tokens too. A string says why
    transformers has to do it, and the cache then holds what it did.
    """
    if module.training:
        return "it wants a cache in training mode"
    if not may_replay() or not ordinary(inputs, real, positions, types, memory, memory_real):
        return "it wants a cache under autocast, a compiler, a mode or another back end"
    if body.cross != (memory is not None):
        return "it wants a cache without an encoder's output"
    if cache is None:
        cache = DynamicCache(config=module.config)
        if body.cross:
            cache = EncoderDecoderCache(cache, DynamicCache(config=module.config))
    try:
        decoder = _decoders.get(body) or _decoders.setdefault(body, _Decoder(body))
        return decoder.run(inputs, real, positions, types, memory, memory_real, cache), cache
    except Unfit as reason:
        return str(reason)


class _Decoder:
    """A body's recurrent twin, and the recordings of its steps."""

    def __init__(self, body: Body) -> None:
        layers = body.stack.layers
        own = [x.self_attention if body.cross else x.attention for x in layers]
        self._cross = [x.cross_attention for x in layers] if body.cross else []
        self._shape = _shape([*own, *self._cross])
        windows = (x.inner_attention.window() for x in own)
        self._windows = [None if x is None else x[0] + 1 for x in windows]
        self._embedding = body.embedding
        self._twin: Any = to_recurrent(body.stack)
        self._parts = nn.ModuleList([self._embedding, self._twin])
        self._steps = Steps(self._parts)

    def run(
        self,
        inputs: Tensor,
        real: Tensor | None,
        positions: Tensor | None,
        types: Tensor | None,
        memory: Tensor | None,
        memory_real: Tensor | None,
        cache: Any,
    ) -> Tensor:
        weights = self._weights(inputs, memory)
        batch, count = inputs.shape[:2]
        if memory is not None and (type(cache) is not EncoderDecoderCache or len(memory) != batch):
            raise Unfit("the cache or the encoder's output does not go with the tokens")
        own = cache if memory is None else cache.self_attention_cache
        groups, places = grouped(own, self._windows)
        states = [group.stored(batch, self._shape).extended(count) for group in groups]
        length = states[0].length
        if any(x.length != length for x in states):
            raise Unfit("the cache's layers differ in length")
        if real is not None and (real.shape, real.dtype) != ((batch, length), torch.bool):
            raise Unfit("the mask does not cover the cache and the new tokens")
        tokens = self._tokens(inputs, positions, types, length)
        stores = [_for_kernel(x, real) for x in states]
        kept = None
        if memory is not None:
            kept = remembered(cache, self._cross, self._shape, memory, memory_real)
            stores.append(_for_kernel(kept.stored, kept.real))

        beams = kept and kept.stored.beams
        step, hidden = partial(self._step, places, stores, beams), None
        if count <= (_MOST_TOKENS if length > count else _MOST_FIRST_TOKENS):
            loose = [x for three in stores for x in three]
            key = (*places, beams, *[x.shape for x in tokens], *[x is None for x in loose])
            present = [x for x in loose if x is not None]
            key += (torch.is_inference_mode_enabled(),)
            hidden = self._steps.run(key, step, tokens, weights, present)
        hidden = step(tokens) if hidden is None else hidden

        for group, state in zip(groups, states, strict=True):
            group.hold(state)
        if kept is not None:
            kept.keep_in(cache)
        return hidden

    def _weights(self, inputs: Tensor, memory: Tensor | None) -> list[Tensor]:
        guard = self._steps.guard_of(self._parts, sealed=True)  # The route watches the weights.
        if not guard.is_plain:
            raise Unfit("our layers are patched, or somebody listens to them")
        if torch.is_grad_enabled() and recorded(inputs, memory, *guard.weights):
            raise Unfit("it wants both gradients and a cache")
        if not inputs.numel() or inputs.dim() != 2 + inputs.is_floating_point():
            raise Unfit("its tokens are none, or no batch of sequences")
        if inputs.is_floating_point() and inputs.dtype is not self._shape.dtype:
            raise Unfit("its embeddings are not in the model's dtype")
        return guard.weights

    def _tokens(
        self, inputs: Tensor, positions: Tensor | None, types: Tensor | None, length: int
    ) -> list[Tensor]:
        """The arguments of the embedding, always laid out alike, as a recording needs them."""
        batch, count = inputs.shape[:2]
        if positions is None:
            positions = torch.arange(length - count, length)[None]
        if any(
            x is not None and x.shape not in ((batch, count), (1, count))
            for x in (positions, types)
        ):
            raise Unfit("its positions or types do not go with its tokens")
        checked = self._embedding.checked(inputs, positions, types)
        return [x.clone(memory_format=torch.contiguous_format) for x in checked if x is not None]

    def _step(
        self, places: list[int], stores: list[Any], beams: int | None, tokens: list[Tensor]
    ) -> Tensor:
        """`places` are the layers' stores. With `beams`, the last store is that of the memory."""
        heads, counts = self._shape.heads, Counter[int]()
        state: list[Any] = []
        for layer, place in enumerate(places):
            own = Reading(stores[place], heads, counts[place], tokens[1])
            counts[place] += 1
            state.append([own, Reading(stores[-1], heads, layer, None, beams)] if beams else own)
        x = self._embedding.embed(*tokens)
        hidden: Tensor = self._twin.prefill(x, *[None] * bool(beams), state=state)[0]
        return hidden


def _shape(layers: Sequence[Any]) -> Shape:
    if not all(isinstance(x.inner_attention, ExactSoftmax) for x in layers):
        raise Unfit("it wants a cache of more than keys and values")
    sizes = {(x.n_kv_heads or x.n_heads, x.out_projection.in_features // x.n_heads) for x in layers}
    if len(sizes) > 1:
        raise Unfit("it wants a cache of layers that differ in size")
    return Shape(*sizes.pop(), layers[0].out_projection.weight.dtype)


def _for_kernel(state: StoredKeys, real: Tensor | None) -> list[Tensor | None]:
    is_cut = real is not None and state.forgotten
    return [state.store(), state.owners, real[:, state.forgotten :] if is_cut else real]  # type: ignore[index]
