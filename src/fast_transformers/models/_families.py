"""The configs of transformers' Llama, Qwen2, Qwen3 and Qwen3.5, as stacks of our layers."""

from typing import Any

import torch
from torch import nn

from .._layers.quantizing import quantize_layers
from .._support.options import whole_number
from ..attention import (
    AttentionLayer,
    FullAttention,
    GatedDeltaNetAttention,
    GatedFullAttention,
    LocalAttention,
)
from ..functional.frequencies import KEYS, ORIGINAL
from ..transformers import TransformerEncoder, TransformerEncoderLayer
from . import _generation_config
from ._checkpoint import CONFIG, Checkpoint, optional
from ._published_weights import fill

_QWEN3_5 = "qwen3_5_text"
_LAYER_TYPES = {
    "llama": ["full_attention"],
    "qwen2": ["full_attention", "sliding_attention"],
    "qwen3": ["full_attention", "sliding_attention"],
    _QWEN3_5: ["full_attention", "linear_attention"],
}
# Fields that would change what is computed, and the values that we implement.
_ONLY: dict[str, list[Any]] = {
    "hidden_act": ["silu", "swish"],
    "quantization_config": [None],
    "configuration_files": [None, []],
    "gguf_file": [None],
    "per_layer_config": [None, {}],
    "is_causal": [True, None],
    "add_cross_attention": [False],
    "attention_chunk_size": [None],
    "attn_output_gate": [True],
    "rope_interleaved": [False],
}


def load(kind: Any, checkpoint: Checkpoint, dtype: torch.dtype, quantize: bool) -> Any:
    """A model of the class `kind`, with the checkpoint's weights, tokens and settings."""
    config = _text_config(checkpoint.config)
    tied = config.tie_word_embeddings or checkpoint.config.get("tie_word_embeddings", False)
    model = build(kind, config)
    model.trained_length = config.max_position_embeddings
    _generation_config.read(model, checkpoint, config)
    finish = quantize_layers if quantize else id
    fill(model, checkpoint.read_weights(), dtype, tied, config.model_type == _QWEN3_5, finish)
    return model


def build(kind: Any, config: Any) -> Any:
    """The model of one of transformers' config objects, on the meta device."""
    with torch.device("meta"):
        layers = [_layer(config, layer_type) for layer_type in _layer_types(config)]
        norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        model = kind(config.vocab_size, TransformerEncoder(layers, norm))
    if config.pad_token_id in range(-config.vocab_size, config.vocab_size):
        model.embedding.padding_idx = config.pad_token_id % config.vocab_size  # It is not trained.
    return model


def _require(field: str, value: Any, implemented: list[Any]) -> None:
    if value not in implemented:
        raise ValueError(
            f"{field} in {CONFIG} is {value!r:.100}, which is not implemented. "
            f"It must be {' or '.join(map(repr, implemented))}."
        )


def _text_config(fields: dict[str, Any]) -> Any:
    """transformers' own config object, which knows the defaults and the older spellings."""
    _require("model_type", fields.get("model_type"), [*_LAYER_TYPES, "qwen3_5"])
    text = fields.get("text_config") if fields["model_type"] == "qwen3_5" else None
    for name, value in [*fields.items(), *(text.items() if isinstance(text, dict) else ())]:
        if name in _ONLY:
            _require(name, value, _ONLY[name])
    transformers, errors = optional("transformers"), optional("huggingface_hub.errors")
    try:
        config = transformers.AutoConfig.for_model(**fields).get_text_config()
        # As its layers do: only now is an original length beside the scaling put into it.
        config.standardize_rope_params()
    except (errors.StrictDataclassError, KeyError, TypeError, ArithmeticError) as error:
        raise ValueError(f"{CONFIG} is invalid: {error}") from error
    _require("text_config's model_type", config.model_type, [*_LAYER_TYPES])
    rope = config.rope_parameters
    # Text has one position on all of Qwen3.5's three axes, so their sections change nothing.
    _require("rope_type of rope_scaling or rope_parameters", rope.get("rope_type"), list(KEYS))
    if config.model_type != _QWEN3_5:
        _require("partial_rotary_factor", rope.get("partial_rotary_factor"), [1, None])
    if "sliding_attention" not in _LAYER_TYPES[config.model_type]:
        _require("sliding_window", getattr(config, "sliding_window", None), [None])
    return config


def _layer_types(config: Any) -> list[str]:
    count = config.num_hidden_layers
    layer_types = getattr(config, "layer_types", None) or ["full_attention"] * count
    for layer_type in layer_types:
        _require("An entry of layer_types", layer_type, _LAYER_TYPES[config.model_type])
    return layer_types


def _layer(config: Any, layer_type: str) -> TransformerEncoderLayer:
    is_delta = layer_type == "linear_attention"
    return TransformerEncoderLayer(
        _delta_attention(config) if is_delta else _softmax_attention(config, layer_type),
        config.hidden_size,
        config.intermediate_size,
        dropout=0.0,
        activation="swiglu",
        norm_first=True,
        normalization="rms",
        bias=config.model_type == "llama" and config.mlp_bias,
        norm_eps=config.rms_norm_eps,
    )


def _softmax_attention(config: Any, layer_type: str) -> AttentionLayer:
    family, width, heads = config.model_type, config.hidden_size, config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or width // heads
    bias = "qkv" if family == "qwen2" else config.attention_bias
    dropout = config.attention_dropout or 0.0
    fraction = config.rope_parameters.get("partial_rotary_factor")
    attention: nn.Module
    if family == _QWEN3_5:
        attention = GatedFullAttention(width, heads * head_width, bool(bias), dropout)
    elif layer_type == "sliding_attention":
        if not config.sliding_window:
            raise ValueError(
                f"layer_types in {CONFIG} needs sliding_window and use_sliding_window."
            )
        # Their window ends at the query. Ours is centred on it, and the causal mask halves it.
        attention = LocalAttention(2 * config.sliding_window - 1, attention_dropout=dropout)
    else:
        attention = FullAttention(attention_dropout=dropout)
    return AttentionLayer(
        attention,
        width,
        heads,
        head_width,
        head_width,
        n_kv_heads=config.num_key_value_heads,
        rotary=True,
        rotary_base=config.rope_parameters["rope_theta"],
        rotary_fraction=1.0 if fraction is None else fraction,
        rotary_scaling=_scaling(config),
        causal=True,
        bias=bias,
        qk_norm=family in ("qwen3", _QWEN3_5),
        norm_eps=config.rms_norm_eps,
    )


def _scaling(config: Any) -> dict[str, Any] | None:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        return None
    needed, optional_keys = KEYS[rope["rope_type"]]
    scaling = {key: rope[key] for key in ("rope_type", *needed, *optional_keys) if key in rope}
    if rope["rope_type"] == "yarn" and rope.get("factor") is None:
        original = whole_number(ORIGINAL, rope[ORIGINAL])
        scaling["factor"] = config.max_position_embeddings / original
    return scaling


def _delta_attention(config: Any) -> AttentionLayer:
    heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    values_per_key_head = config.linear_value_head_dim * value_heads // heads
    sizes = config.hidden_size, heads, config.linear_key_head_dim, values_per_key_head
    attention = GatedDeltaNetAttention(
        *sizes,
        n_value_heads=value_heads,
        conv_size=config.linear_conv_kernel_dim,
        bias=False,
        norm_eps=config.rms_norm_eps,
    )
    return AttentionLayer(attention, *sizes, causal=True, bias=False)
