"""Changing the inner attentions of a model, and nothing else."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, TypeVar

from torch import nn

from .._layers.blocks import Block
from .._layers.projections import Projections, check_can_be_causal
from .._support.options import check_is_module, integer
from ..attention import FullAttention, GatedFullAttention
from ..attention.base import SoftmaxAttention
from ..builders import AttentionBuilder, RecurrentAttentionBuilder
from ..models import LanguageModel
from ..recurrent.attention import RecurrentAttentionLayer, RecurrentCrossAttentionLayer
from ..recurrent.attention.stepping import Stepping

_Model = TypeVar("_Model", bound=nn.Module)
# What a softmax does to its scores belongs to the trained model, not to the choice of keys.
_KEPT = "softmax_temp", "softcap", "sinks", "alibi"


def swap_attention(
    model: _Model, attention_type: str, layers: Iterable[int] | None = None, **options: Any
) -> _Model:
    """Give a model's self attention layers another inner attention, in place.

    Projections, norms and rotary positions stay. Heads, widths, the scale and the dropout come
    from each layer, and new gates start as their type starts them. On an error nothing changes.

    Args:
        model: An encoder, a decoder, a LanguageModel, or any module that holds our layers.
        attention_type: A name that the builders know.
        layers: Indices among the self attention layers; all of them by default.
        options: The builder's options for that type.

    Returns:
        `model`.
    """
    check_is_module(model)
    found = _self_attentions(model)
    chosen = [found[i] for i in _indices(layers, len(found))]
    language_models = [x for x in model.modules() if isinstance(x, LanguageModel)]
    causal = {x for one in language_models for x in one.modules()}
    built = [_built(layer, attention_type, options) for layer in chosen]
    for layer, attention in zip(chosen, built, strict=True):
        if layer.causal or layer in causal:
            check_can_be_causal(attention)
    for layer, attention in zip(chosen, built, strict=True):
        layer.inner_attention = attention
    return model


def _self_attentions(model: nn.Module) -> list[Projections]:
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


def _indices(layers: Iterable[int] | None, count: int) -> list[int]:
    if layers is not None and not isinstance(layers, Iterable):
        raise TypeError(f"layers is {layers!r}, but must be a list of indices, such as [0, 2].")
    indices = [
        integer("An entry of layers", i) for i in (range(count) if layers is None else layers)
    ]
    if not indices or not all(-count <= i < count for i in indices):
        raise ValueError(f"layers is {indices}, but must hold indices from 0 to {count - 1}.")
    return sorted({i % count for i in indices})


def _built(layer: Projections, attention_type: str, options: dict[str, Any]) -> Any:
    old, sizes = layer.inner_attention, layer._saved_options()
    kind = (
        RecurrentAttentionBuilder
        if isinstance(layer, RecurrentAttentionLayer)
        else AttentionBuilder
    )
    builder = kind.from_dictionary(options)
    kept = {name: getattr(old, name, None) for name in _KEPT}
    builder._offered = {
        "query_dimensions": sizes["d_keys"],
        "attention_dropout": getattr(getattr(old, "dropout", None), "p", 0.0),
        "event_dispatcher": layer.event_dispatcher,
    }
    builder._offered_to_gates = {
        "model_dimensions": sizes["d_model"],
        "n_heads": layer.n_heads,
        "n_kv_heads": layer.n_kv_heads,
        "value_dimensions": sizes["d_values"],
        "bias": sizes["bias"],
    }
    new = builder.get(attention_type)
    if unused := sorted(options.keys() - builder._options_of(attention_type)):
        raise ValueError(f"{attention_type!r} has no option {unused[0]}.")
    if not isinstance(new, nn.Module):
        return new
    like = next(x for x in chain(layer.parameters(), layer.buffers()) if x.is_floating_point())
    new.to(like.device, like.dtype).train(layer.training)
    for name, value in kept.items():
        for part in new.modules() if name not in options and value is not None else ():
            if isinstance(part, SoftmaxAttention) and hasattr(part, name):
                setattr(part, name, value)
    return _with_gate_of(old, new, bool(options))


def _with_gate_of(old: Any, new: Any, has_options: bool) -> nn.Module:
    """Qwen3.5's trained gate on the output would be lost, unless the new type brings its own."""
    if not isinstance(old, GatedFullAttention) or getattr(new, "needs_input", False):
        return new  # type: ignore[no-any-return]
    if isinstance(old, Stepping):
        raise ValueError("Swap the attention of the parallel model: its twin will follow.")
    is_default = type(new) is FullAttention and not has_options
    gated = GatedFullAttention(old.model_dimensions, 1, inner_attention=None if is_default else new)
    gated.gate_projection, gated.dropout = old.gate_projection, old.dropout
    return gated.train(old.training)
