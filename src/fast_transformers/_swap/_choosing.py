"""Which layers a swap changes."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from .._layers.blocks import Block
from .._layers.projections import Projections
from .._support.options import integer
from ..recurrent.attention import RecurrentCrossAttentionLayer
from ._parts import ON_TRIAL, always_slides, rules, softmaxes, window


def self_attentions(model: nn.Module) -> list[Projections]:
    crossing = {
        getattr(x, "cross_attention", None) for x in model.modules() if isinstance(x, Block)
    }
    layers = [x for x in model.modules() if isinstance(x, Projections) and x not in crossing]
    if layers := [x for x in layers if not isinstance(x, RecurrentCrossAttentionLayer)]:
        return layers
    raise ValueError(
        f"{type(model).__name__} holds no AttentionLayer. For a model of transformers, call "
        "integrations.huggingface.use_attention, or load it with LanguageModel.from_pretrained."
    )


def by_index(found: list[Projections], layers: Iterable[int]) -> list[Projections]:
    if not isinstance(layers, Iterable):
        raise TypeError(f"layers is {layers!r}, but must be a list of indices, such as [0, 2].")
    indices, count = [integer("An entry of layers", i) for i in layers], len(found)
    if not indices or not all(-count <= i < count for i in indices):
        raise ValueError(f"layers is {indices}, but must hold indices from 0 to {count - 1}.")
    return [found[i] for i in sorted({i % count for i in indices})]


def by_default(found: list[Projections]) -> list[Projections]:
    """The softmaxes over the whole text. Failing those the sliding ones, and failing those all."""
    soft = [x for x in found if softmaxes(x.inner_attention) == rules(x.inner_attention)]
    if soft:
        return [x for x in soft if _own_window(x.inner_attention) is None] or soft
    attentions = [x.inner_attention for x in found]
    kinds = {type(x).__name__ for x in attentions}
    if len(kinds) > 1 and any(isinstance(x, nn.Module) and [*x.parameters()] for x in attentions):
        raise ValueError(
            f"The model is a hybrid of {' and '.join(sorted(kinds))}, with no softmax layer. A "
            "swap would throw their trained weights away. Name the layers to swap in layers=."
        )
    return found


def _own_window(attention: Any) -> tuple[int, int] | None:
    return None if getattr(attention, ON_TRIAL, False) else window(attention)


def keep_windows(old: list[Any], new: list[Any]) -> None:
    """For layers that nobody named. One window that they all share may give way to another."""
    before, after = [_own_window(x) for x in old], [window(x) for x in new]
    changes = before != after and (len(set(before)) > 1 or None in after)
    lapses = any(always_slides(x) and not always_slides(y) for x, y in zip(old, new, strict=True))
    if any(before) and (changes or lapses):
        raise ValueError(
            "Every softmax layer of the model has a sliding window, which this swap would not "
            "keep at every length. To change those layers all the same, name them in layers=."
        )
    for attention, had, has in zip(new, before, after, strict=True):
        if has and not had:
            setattr(attention, ON_TRIAL, True)
