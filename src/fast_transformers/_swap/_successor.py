"""A layer's new attention, with all that it takes over from the old one."""

import re
from itertools import chain
from typing import Any

from torch import Tensor, nn

from .._layers.projections import Projections
from ..attention import FullAttention, GatedFullAttention
from ..attention.linear_attention import FeatureAttention
from ..builders import AttentionBuilder, RecurrentAttentionBuilder
from ..builders.attention_builders import BaseAttentionBuilder
from ..recurrent.attention import RecurrentAttentionLayer
from ..recurrent.attention.stepping import Stepping
from ._parts import ON_TRIAL, parts, rules, softmaxes

#: What a softmax does to its scores belongs to the trained model, not to the choice of keys.
#: Each has the value that turns it off.
_SCORES = {"softmax_temp": None, "softcap": None, "sinks": False, "alibi": False}


def successor(layer: Projections, attention_type: str, options: dict[str, Any]) -> Any:
    """The old attention is only read, so that a refusal leaves it whole."""
    old = layer.inner_attention
    new = _built(layer, attention_type, options)
    if isinstance(new, nn.Module):
        like = next(x for x in chain(layer.parameters(), layer.buffers()) if x.is_floating_point())
        new.to(like.device, like.dtype).train(layer.training)
    if not options and list(map(type, parts(old))) == list(map(type, parts(new))):
        return old
    _keep_scores(old, new, options)
    for before in rules(old):
        for after in rules(new):
            _keep_weights(before, after, options)
    return _with_gate_of(old, new)


def _built(layer: Projections, attention_type: str, options: dict[str, Any]) -> Any:
    old, sizes = layer.inner_attention, layer._saved_options()
    steps = isinstance(layer, RecurrentAttentionLayer)
    builder = (RecurrentAttentionBuilder if steps else AttentionBuilder).from_dictionary(options)
    if fault := builder._fault_in(attention_type):
        raise ValueError(fault)
    waived = {name for name in _SCORES if not _is_on(options.get(name))}
    if unused := sorted(options.keys() - builder._options_of(attention_type) - waived):
        raise ValueError(f"{attention_type!r} has no option {unused[0]}.")
    softmax = [*softmaxes(old), old][0]
    builder._offered = _options_kept(builder, attention_type, old) | {
        "query_dimensions": sizes["d_keys"],
        "attention_dropout": getattr(getattr(softmax, "dropout", None), "p", 0.0),
        "event_dispatcher": getattr(softmax, "event_dispatcher", layer.event_dispatcher),
    }
    builder._offered_to_gates = {
        "model_dimensions": sizes["d_model"],
        "n_heads": layer.n_heads,
        "n_kv_heads": layer.n_kv_heads,
        "value_dimensions": sizes["d_values"],
        "bias": sizes["bias"],
    }
    return builder.get(attention_type)


def _options_kept(builder: BaseAttentionBuilder, attention_type: str, old: Any) -> dict[str, Any]:
    """A type that stays keeps its own numbers and flags, such as its window."""
    kept: dict[str, Any] = {}
    if getattr(old, ON_TRIAL, False):
        return kept
    for kind, names in (builder._registry[x] for x in re.split("[:,]", attention_type)):
        for part in (x for x in parts(old) if type(x) is kind):
            values = {name: getattr(part, name, None) for name in names if name not in _SCORES}
            kept |= {name: x for name, x in values.items() if isinstance(x, (int, float))}
            saved: dict[str, Any] = getattr(part, "_saved_options", dict)()
            if "bias" in saved:
                kept["bias"] = saved["bias"] is not None
    return kept


def _is_on(value: Any) -> bool:
    return isinstance(value, Tensor) or bool(value)


def _keep_scores(old: Any, new: Any, options: dict[str, Any]) -> None:
    usual, takers = [*softmaxes(old), old][0], rules(new)
    lost: dict[str, str] = {}  # Each option, and a part that lacks it.
    for name in _SCORES:
        # sinks=True asks for sinks, not for trained ones to start again.
        if name in options and not (name == "sinks" and options[name] is True):
            continue
        for part in parts(new):
            source = next((x for x in rules(old) if type(x) is type(part)), usual)
            if not _is_on(value := getattr(source, name, None)):
                continue
            clashes = name == "alibi" and getattr(part, "_moves_tokens", False)
            if hasattr(part, name) and not clashes:
                setattr(part, name, value)
            elif part in takers:
                lost[name] = type(part).__name__ + (" with global_tokens" if clashes else "")
    if lost:
        waivers = ", ".join(f"{name}={_SCORES[name]}" for name in lost)
        raise ValueError(
            f"The model has {' and '.join(lost)}, which {[*lost.values()][-1]} cannot apply. "
            f'Choose a type such as "block-sparse", or pass {waivers} to do without.'
        )


def _keep_weights(old: Any, new: Any, options: dict[str, Any]) -> None:
    """Linear types hand on their feature map, and a type that stays its very parameters."""
    if isinstance(old, FeatureAttention) and isinstance(new, FeatureAttention):
        new.eps = old.eps
        if "feature_map" not in options:
            new.feature_map = old.feature_map
    if type(old) is not type(new) or not isinstance(old, nn.Module):
        return
    fresh = dict(chain(new.named_parameters(), new.named_buffers()))
    for name, weight in chain(old.named_parameters(), old.named_buffers()):
        if name.partition(".")[0] in (*_SCORES, "feature_map"):
            continue
        if type(fresh.get(name)) is not type(weight) or fresh[name].shape != weight.shape:
            raise ValueError(
                f"With {', '.join(options) or 'this swap'}, the trained {name} of "
                f"{type(old).__name__} would not fit, and be lost. Build a new model instead."
            )
        owner, _, attribute = name.rpartition(".")
        setattr(new.get_submodule(owner), attribute, weight)


def _with_gate_of(old: Any, new: Any) -> Any:
    """Qwen3.5's trained gate on the output would be lost, unless the new type brings its own."""
    brings_own = any(getattr(x, "_gates_output", False) for x in rules(new))
    if not isinstance(old, GatedFullAttention) or brings_own:
        return new
    if isinstance(old, Stepping):
        raise ValueError("Swap the attention of the parallel model: its twin will follow.")
    is_plain = type(new) is FullAttention and not any(_is_on(getattr(new, x)) for x in _SCORES)
    gated = GatedFullAttention(old.model_dimensions, 1, inner_attention=None if is_plain else new)
    gated.train(old.training).gate_projection = old.gate_projection
    gated.dropout = new.dropout if is_plain else old.dropout
    gated.event_dispatcher = new.event_dispatcher
    return gated
