"""A plan as our modules, on the meta device."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .._layers.embeddings import Embeddings
from .._layers.layouts import OffsetRMSNorm
from .._layers.slots import DistanceBias, FeedForward, NormPair
from .._support.options import whole_number
from ..attention import (
    AttentionLayer,
    FullAttention,
    GatedDeltaNetAttention,
    GatedFullAttention,
    LocalAttention,
)
from ..backends.portable import geglu, swiglu, tanh_gelu
from ..functional.frequencies import KEYS, ORIGINAL
from ..transformers import (
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from .body import Body
from .plan import DELTA, SLIDING, Plan, Unimplemented, require

#: By transformers' names for them.
ACTIVATIONS: dict[str, Any] = {
    **dict.fromkeys(("gelu", "gelu_python"), functional.gelu),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh"), tanh_gelu),
    **dict.fromkeys(("silu", "swish"), functional.silu),
    "relu": functional.relu,
}
JOINED = {functional.silu: swiglu, functional.gelu: geglu}


def build(plan: Plan, owned: bool = False) -> Body:
    """With `owned`, the weights will be our own, so SwiGLU has the builders' one `linear1`."""
    with torch.device("meta"):
        bias = None
        if plan.buckets is not None:
            table = _table(plan.buckets, plan.heads)
            bias = DistanceBias(table, plan.buckets, plan.bucket_reach, plan.causal)
        layers = [_layer(plan, i, kind, bias, owned) for i, kind in enumerate(plan.kinds())]
        stack = TransformerDecoder if plan.cross else TransformerEncoder
        last_norm = _norm(plan, plan.width) if plan.norm_first else None
        return Body(_embeddings(plan), stack(layers, last_norm), plan)


def _table(rows: int | None, width: int) -> Any:
    # Drawing its values, even on the meta device, would import torch's compiler.
    return None if rows is None else nn.Embedding(rows, width, _weight=torch.empty(rows, width))


def _embeddings(plan: Plan) -> Embeddings:
    places = plan.learned_positions and plan.learned_positions + plan.position_offset
    return Embeddings(
        _table(plan.vocabulary, plan.width),
        _table(places, plan.width),
        _table(plan.token_types, plan.width),
        _norm(plan, plan.width) if plan.first_norm else None,
        plan.input_dropout,
        scale=plan.width**0.5 if plan.scales_tokens else 1.0,
        scales_vectors=plan.scales_vectors,
        rounds_scale=plan.rounds_scale,
        offset=plan.position_offset,
        padding_id=plan.padding_id,
        types_are_tokens=plan.types_are_tokens,
    )


def _norm(plan: Plan, width: int) -> nn.Module:
    if plan.norm == "layer":
        return nn.LayerNorm(width, plan.eps, bias=plan.norm_bias)
    return (nn.RMSNorm if plan.norm == "rms" else OffsetRMSNorm)(width, plan.eps)


def _layer(plan: Plan, index: int, kind: str, bias: DistanceBias | None, owned: bool) -> nn.Module:
    attentions = [_delta(plan) if kind == DELTA else _self_attention(plan, index, kind, bias)]
    if plan.cross:
        attentions.append(_projected(plan, FullAttention(*_softmax_options(plan, index))))
    hidden, activation = plan.hidden or 4 * plan.width, ACTIVATIONS[plan.activation]
    block: Any = TransformerDecoderLayer if plan.cross else TransformerEncoderLayer
    options = {"norm_first": plan.norm_first, "bias": plan.hidden_bias}
    layer = block(*attentions, plan.width, hidden, plan.attention_dropout, "swiglu", **options)
    for branch in range(len(attentions) + 1):
        norm = _norm(plan, plan.width)
        pair = NormPair(norm, _norm(plan, plan.width)) if plan.norm_pairs else norm
        setattr(layer, f"norm{branch + 1}", pair)
    if not (owned and plan.gated and activation is functional.silu):
        del layer.linear1, layer.linear2
        layer.activation = None
        layer.feed_forward = FeedForward(
            plan.width,
            hidden,
            JOINED[activation] if plan.joins_gate else activation,
            2 * hidden if plan.joins_gate else hidden,
            plan.gated,
            plan.hidden_bias,
            plan.hidden_dropout,
            plan.network_dropout,
        )
    return layer  # type: ignore[no-any-return]


def _head_width(plan: Plan) -> int:
    return plan.head_width or plan.width // plan.heads


def _softmax_options(plan: Plan, index: int) -> tuple[float | None, float]:
    """The temperature, with None for the usual one, and the rate of dropout."""
    usual = _head_width(plan) ** -0.5
    scale = (plan.scale_width or _head_width(plan)) ** -0.5 if plan.is_scaled else 1.0
    scale /= index + 1 if plan.scales_by_depth else 1
    return None if scale == usual else scale, plan.weight_dropout or 0.0


def _projected(plan: Plan, attention: nn.Module, **options: Any) -> AttentionLayer:
    sizes = plan.width, plan.heads, _head_width(plan), _head_width(plan)
    return AttentionLayer(
        attention, *sizes, n_kv_heads=plan.kv_heads, bias=plan.attention_bias, **options
    )


def _self_attention(plan: Plan, index: int, kind: str, bias: DistanceBias | None) -> AttentionLayer:
    scale, dropout = _softmax_options(plan, index)
    attention: nn.Module
    if plan.gates_attention:
        channels = plan.heads * _head_width(plan)
        attention = GatedFullAttention(plan.width, channels, bool(plan.attention_bias), dropout)
    elif kind != SLIDING:
        attention = FullAttention(scale, dropout)
    elif plan.window is None or plan.window < plan.causal:
        raise Unimplemented(
            f"layer_types in the config needs a sliding_window, but that is {plan.window} "
            "(or use_sliding_window is off)."
        )
    else:  # Our window is centred on the query, and a causal mask halves it.
        attention = LocalAttention(2 * plan.window + (-1 if plan.causal else 1), scale, dropout)
    if bias is not None:
        attention.distance_bias = bias
    rope = plan.rope[kind] if plan.rope and plan.rope_by_type else plan.rope
    rotary = {} if rope is None else _rotary(plan, rope)
    layer = _projected(plan, attention, causal=plan.causal, qk_norm=plan.qk_norm, **rotary)
    for name in ("query_norm", "key_norm") if plan.qk_norm else ():
        setattr(layer, name, _norm(plan, _head_width(plan)))
    return layer


def _rotary(plan: Plan, rope: dict[str, Any]) -> dict[str, Any]:
    # Text has one position on all of Qwen3.5's three axes, so their sections change nothing.
    require("rope_type of rope_scaling or rope_parameters", rope.get("rope_type"), list(KEYS))
    fraction = rope.get("partial_rotary_factor")
    if not plan.partial_rope:
        require("partial_rotary_factor", fraction, [1, None])
    needed, optional = KEYS[rope["rope_type"]]
    scaling = {key: rope[key] for key in ("rope_type", *needed, *optional) if key in rope}
    if rope["rope_type"] == "yarn" and rope.get("factor") is None:
        scaling["factor"] = plan.trained_length / whole_number(ORIGINAL, rope[ORIGINAL])
    return {
        "rotary": True,
        "rotary_base": rope["rope_theta"],
        "rotary_fraction": 1.0 if fraction is None else fraction,
        "rotary_scaling": None if rope["rope_type"] == "default" else scaling,
    }


def _delta(plan: Plan) -> AttentionLayer:
    values_per_key_head = plan.delta_value_width * plan.delta_value_heads // plan.delta_heads
    sizes = plan.width, plan.delta_heads, plan.delta_key_width, values_per_key_head
    attention = GatedDeltaNetAttention(
        *sizes,
        n_value_heads=plan.delta_value_heads,
        conv_size=plan.delta_taps,
        bias=False,
        norm_eps=plan.eps,
    )
    return AttentionLayer(attention, *sizes, causal=True, bias=False)
