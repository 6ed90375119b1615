"""A causal counterpart's calls that have or want a cache. Each is one native call."""

from collections import Counter
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from ..._families.body import Body
from ..._replay.passes import may_replay_pass, replayed_pass
from ..._replay.steps import may_replay
from ..._support.int8_mark import is_marked
from ..._support.torch_internals.tensors import ordinary, recorded
from ...attention.full_attention import ExactSoftmax
from ...recurrent.stored import Reading, Shape, StoredKeys, Unfit
from ...utils import to_recurrent
from ._cache import grouped
from ._memory import remembered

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


class _Twin(nn.Module):
    """A body's arithmetic, for tokens that follow stored ones."""

    is_sealed = True  # The route watches the weights before each call.

    def __init__(self, body: Body, heads: int) -> None:
        super().__init__()
        self.embedding, self.cross, self.heads = body.embedding, body.cross, heads
        self.stack: Any = to_recurrent(body.stack)

    def run(self, inputs: Tensor, positions: Tensor, types: Tensor | None, *rest: Any) -> Tensor:
        """Three tensors follow for each store, the memory's last, and then each layer's store."""
        *tensors, places = rest
        stores = [tensors[i : i + 3] for i in range(0, len(tensors), 3)]
        counts, state = Counter[int](), list[Any]()
        for layer, place in enumerate(places):
            own = Reading(stores[place], self.heads, counts[place], positions)
            counts[place] += 1
            state.append([own, Reading(stores[-1], self.heads, layer)] if self.cross else own)
        x = self.embedding.embed(inputs, positions, types)
        hidden: Tensor = self.stack.prefill(x, *[None] * self.cross, state=state)[0]
        return hidden


class _Decoder:
    """Takes a body's states from a cache, runs its twin, and puts them back."""

    def __init__(self, body: Body) -> None:
        layers = body.stack.layers
        own = [x.self_attention if body.cross else x.attention for x in layers]
        self._cross = [x.cross_attention for x in layers] if body.cross else []
        self._shape = _shape([*own, *self._cross])
        windows = (x.inner_attention.window() for x in own)
        self._windows = [None if x is None else x[0] + 1 for x in windows]
        self._in_bytes = {i for i, x in enumerate(own) if is_marked(x.inner_attention)}
        self._twin = _Twin(body, self._shape.heads)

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
        self._check(inputs, memory)
        batch, count = inputs.shape[:2]
        if memory is not None and (type(cache) is not EncoderDecoderCache or len(memory) != batch):
            raise Unfit("the cache or the encoder's output does not go with the tokens")
        own = cache if memory is None else cache.self_attention_cache
        groups, places = grouped(own, self._windows, self._in_bytes)
        states = [group.stored(batch, self._shape).extended(count) for group in groups]
        length = states[0].length
        if any(x.length != length for x in states):
            raise Unfit("the cache's layers differ in length")
        if real is not None and (real.shape, real.dtype) != ((batch, length), torch.bool):
            raise Unfit("the mask does not cover the cache and the new tokens")
        tokens = self._tokens(inputs, positions, types, length)
        stores = [x for state in states for x in _for_kernel(state, real)]
        kept = None
        if memory is not None:
            kept = remembered(cache, self._cross, self._shape, memory, memory_real)
            stores += _for_kernel(kept.stored, kept.real)

        twin, hidden = self._twin, None
        if may_replay_pass(twin, inputs):
            axes = "NL".ljust(inputs.dim(), "."), "NL", "NL"
            hidden = replayed_pass(twin, _Twin.run, tokens, axes, tuple(places), loose=stores)
        hidden = twin.run(*tokens, *stores, places) if hidden is None else hidden

        for group, state in zip(groups, states, strict=True):
            group.hold(state)
        if kept is not None:
            kept.keep_in(cache)
        return hidden

    def _check(self, inputs: Tensor, memory: Tensor | None) -> None:
        if torch.is_grad_enabled() and recorded(inputs, memory, *self._twin.parameters()):
            raise Unfit("it wants both gradients and a cache")
        if not inputs.numel() or inputs.dim() != 2 + inputs.is_floating_point():
            raise Unfit("its tokens are none, or no batch of sequences")
        if inputs.is_floating_point() and inputs.dtype is not self._shape.dtype:
            raise Unfit("its embeddings are not in the model's dtype")

    def _tokens(
        self, inputs: Tensor, positions: Tensor | None, types: Tensor | None, length: int
    ) -> list[Any]:
        """The arguments of the embedding, each for every sample."""
        batch, count = inputs.shape[:2]
        if positions is None:
            positions = torch.arange(length - count, length)[None]
        if any(
            x is not None and x.shape not in ((batch, count), (1, count))
            for x in (positions, types)
        ):
            raise Unfit("its positions or types do not go with its tokens")
        inputs, *others = self._twin.embedding.checked(inputs, positions, types)
        return [
            inputs,
            *(x if x is None or len(x) == batch else x.expand(batch, -1) for x in others),
        ]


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
