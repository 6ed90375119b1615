"""The keys and values of cross attention, once for all the beams of a text.

transformers repeats the encoder's output for each beam. Neighbouring samples that are equal in
every entry, and in their padding, are therefore projected and stored once.
"""

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...recurrent.stored import Shape, StoredKeys, Unfit
from ._cache import Group, grouped


class Memory(NamedTuple):
    group: Group
    stored: StoredKeys
    real: Tensor | None  # Bool (texts, S).

    def keep_in(self, cache: Any) -> None:
        self.group.hold(self.stored)
        cache.is_updated.update(dict.fromkeys(range(len(self.group.layers)), True))


def remembered(
    cache: Any, layers: Sequence[Any], shape: Shape, memory: Tensor, real: Tensor | None
) -> Memory:
    """What an EncoderDecoderCache holds for these attention layers, or else what they make anew."""
    (group,), _ = grouped(cache.cross_attention_cache, [None] * len(layers))
    stored = group.stored(len(memory), shape)
    if any(bool(cache.is_updated.get(i)) != bool(stored.held) for i in range(len(layers))):
        raise Unfit("the cache has only a part of the encoder's keys")
    expected = (len(memory), stored.held or memory.shape[1]), torch.bool
    if real is not None and (real.shape, real.dtype) != expected:
        raise Unfit("the encoder's mask does not cover its output")
    if not stored.held:
        stored = _projected(layers, shape, memory, real)
    if real is None or stored.beams == 1:
        return Memory(group, stored, real)
    shared = real[:: stored.beams]
    if real.equal(shared.repeat_interleave(stored.beams, 0)):
        return Memory(group, stored, shared)
    group.release()
    return Memory(group, group.stored(len(memory), shape), real)


def _projected(
    layers: Sequence[Any], shape: Shape, memory: Tensor, real: Tensor | None
) -> StoredKeys:
    if memory.dim() != 3 or memory.dtype is not shape.dtype or not memory.numel():
        raise Unfit("the encoder's output is empty, or of another shape or dtype")
    beams = _beams([memory] if real is None else [real, memory])
    texts = memory[::beams].contiguous()
    stored = StoredKeys.empty(len(texts), len(layers), shape)
    stored = stored.extended(texts.shape[1], grows=False)
    for index, layer in enumerate(layers):
        stored.fill(index, *(x.transpose(1, 2) for x in layer._project_memory(texts, texts)))
    stored.beams = beams
    return stored


def _beams(tensors: list[Tensor]) -> int:
    """The largest size of equal groups in which each tensor's samples are the same."""
    beams = len(tensors[0])
    for i in range(1, beams):
        if i % beams and not all(x[i].equal(x[i - 1]) for x in tensors):
            beams = gcd(beams, i)
    return beams
