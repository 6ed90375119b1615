"""Changing the inner attentions of a model, and nothing else."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from .._layers.blocks import Stack
from .._layers.projections import Projections, check_can_be_causal
from .._support.int8_mark import is_marked, set_mark
from .._support.options import check_is_module
from ..attention.full_attention import ExactSoftmax
from ..models import LanguageModel
from ._choosing import by_default, by_index, keep_windows, self_attentions
from ._successor import successor

_Model = TypeVar("_Model", bound=nn.Module)


def swap_attention(
    model: _Model, attention_type: str, layers: Iterable[int] | None = None, **options: Any
) -> _Model:
    """Give a model's self attention layers another inner attention, in place.

    Projections, norms, rotary positions and causality stay. So do a softmax's scale, soft cap,
    sinks, ALiBi and dropout, unless `options` names them: a type that lacks one of the first
    four is refused. New gates start as their type starts them. On an error nothing changes.

    Args:
        model: An encoder, a decoder, a LanguageModel, or any module that holds our layers.
        attention_type: A name that the builders know.
        layers: Indices among the self attention layers. By default all of them, except that a
            hybrid keeps its recurrent layers, and a sliding layer its window.
        options: The builder's options for that type.

    Returns:
        `model`.
    """
    check_is_module(model)
    found = self_attentions(model)
    chosen = by_default(found) if layers is None else by_index(found, layers)
    built = {layer: successor(layer, attention_type, options) for layer in chosen}
    if layers is None:
        keep_windows([x.inner_attention for x in built], list(built.values()))
    needs_flag = {x for x in built if _is_causal(x.inner_attention) and not _is_causal(built[x])}
    for layer in built.keys() & (needs_flag | _in_causal_order(model, found)):
        check_can_be_causal(built[layer])
    for layer, attention in built.items():
        old = layer.inner_attention
        softmaxes = (x for x in old.modules() if isinstance(x, ExactSoftmax))
        in_int8 = all(map(is_marked, (old, *softmaxes)))
        for module in attention.modules():
            set_mark(module, in_int8)
        layer.inner_attention = attention
        layer.causal = layer.causal or layer in needs_flag
    return model


def _is_causal(attention: object) -> bool:
    """Whether it is so without a mask."""
    return getattr(attention, "always_causal", False)


def _in_causal_order(model: nn.Module, layers: list[Projections]) -> set[nn.Module]:
    """The modules that no later token may reach: one causal layer says so for its whole stack."""
    causal: set[nn.Module] = {
        x
        for x in layers
        if x.causal
        or (_is_causal(x.inner_attention) and getattr(x.inner_attention, "can_be_causal", True))
    }
    whole = [
        x
        for x in model.modules()
        if isinstance(x, LanguageModel) or (isinstance(x, Stack) and causal & set(x.modules()))
    ]
    return causal.union(*(x.modules() for x in whole))
