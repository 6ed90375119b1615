"""The options of a Plan, as far as a LanguageModel shows them. This proves nothing."""

from typing import Any

from .._families.building import ACTIVATIONS
from .._families.plan import DELTA, FULL, SLIDING
from .._layers.blocks import swiglu
from ..attention import GatedDeltaNetAttention, LocalAttention


def measured(model: Any) -> dict[str, Any]:
    """`rope` has an entry for each type of layer. What is None is not known."""
    layers = list(model.encoder.layers)
    inner = [_read(layer, "attention.inner_attention") for layer in layers]
    kinds = [
        {LocalAttention: SLIDING, GatedDeltaNetAttention: DELTA}.get(type(x), FULL) for x in inner
    ]
    softmax = [x for x, kind in zip(layers, kinds, strict=True) if kind != DELTA] or layers
    first, attention = softmax[0], _read(softmax[0], "attention")
    heads = _read(attention, "n_heads", 1)
    head_width = _read(attention, "query_projection.out_features", 2 * heads) // heads
    scales = [_number(_read(x, "attention.inner_attention.softmax_temp")) for x in softmax]
    down = _read(first, "feed_forward.down") or _read(first, "linear2")
    activation = _read(first, "feed_forward.activation") or _read(first, "activation")
    names = (name for name, x in ACTIVATIONS.items() if x is activation)
    ropes = [(kind, _rope(x)) for x, kind in zip(layers, kinds, strict=True) if kind != DELTA]
    options = {
        "width": model._width,
        "depth": len(layers),
        "heads": heads,
        "trained_length": model._position_limit or model.trained_length,
        "vocabulary": model.vocab_size,
        "kv_heads": _read(attention, "n_kv_heads", heads),
        "head_width": head_width,
        "attention_bias": _read(attention, "out_projection.bias") is not None,
        "is_scaled": scales[0] != 1,
        "scale_width": round(scales[0] ** -2) if scales[0] else head_width,
        "scales_by_depth": len(set(scales)) > 1,
        "layer_types": kinds,
        "window": inner[kinds.index(SLIDING)].window()[0] + 1 if SLIDING in kinds else None,
        "rope": dict(reversed(ropes)) or {FULL: _rope(first)},
        "hidden": _read(down, "in_features", 1),
        "activation": "silu" if activation is swiglu else next(names, None),
        "hidden_bias": _read(down, "bias") is not None,
        "eps": _read(first, "norm1.before.eps") or _read(first, "norm1.eps"),
        "input_dropout": _read(model, "input_layer.dropout.p"),
        "weight_dropout": float(_read(attention, "inner_attention.dropout.p", 0.0)),
        "attention_dropout": _read(first, "dropout.p"),
    }
    return options | (_delta(inner[kinds.index(DELTA)]) if DELTA in kinds else {})


def _read(module: Any, path: str, default: Any = None) -> Any:
    """Whatever is missing will be named when the models are compared."""
    for name in path.split("."):
        module = getattr(module, name, None)
    return default if module is None else module


def _number(value: Any) -> float | None:
    return value if isinstance(value, (int, float)) else None


def _rope(layer: Any) -> dict[str, Any]:
    rope: dict[str, Any] = _read(layer, "attention.rotary_scaling", {"rope_type": "default"})
    return rope | {
        "rope_theta": _read(layer, "attention.rotary_base", 10_000.0),
        "partial_rotary_factor": _read(layer, "attention.rotary_fraction", 1.0),
    }


def _delta(delta: Any) -> dict[str, int]:
    return {
        "delta_heads": delta.n_heads,
        "delta_value_heads": delta.n_value_heads,
        "delta_key_width": delta.query_dimensions,
        "delta_value_width": delta.value_dimensions * delta.n_heads // delta.n_value_heads,
        "delta_taps": delta.conv_size,
    }
