"""BART (Lewis et al. 2020)."""

from .links import attention
from .part import Part

_LINEARS = "q_proj k_proj v_proj out_proj"
#: Each stack has a field for each of these.
_OWN = {
    "depth": "layers",
    "heads": "attention_heads",
    "hidden": "ffn_dim",
    "layer_dropout": "layerdrop",
}
HARMLESS = """encoder_layers encoder_attention_heads encoder_ffn_dim encoder_layerdrop
    decoder_layers decoder_attention_heads decoder_ffn_dim decoder_layerdrop
    init_std decoder_start_token_id forced_eos_token_id is_decoder"""

ENCODER = Part(
    "bart.BartEncoder",
    fields={
        **{option: f"encoder_{name}" for option, name in _OWN.items()},
        "width": "d_model",
        "vocabulary": "vocab_size",
        "learned_positions": "max_position_embeddings",
        "scales_tokens": "scale_embedding",
        "activation": "activation_function",
        "input_dropout": "dropout",
        "weight_dropout": "attention_dropout",
        "attention_dropout": "dropout",
        "hidden_dropout": "activation_dropout",
        "network_dropout": "dropout",
    },
    fixed={"position_offset": 2, "first_norm": True},
    harmless=HARMLESS,
    modules={
        "embedding.tokens": "embed_tokens",
        "embedding.positions": "embed_positions",
        "embedding.norm": "layernorm_embedding",
    },
    layers="layers",
    layer_modules={
        **attention("attention", "self_attn", _LINEARS),
        "norm1": "self_attn_layer_norm",
        "feed_forward.up": "fc1",
        "feed_forward.down": "fc2",
        "norm2": "final_layer_norm",
    },
    ignores=("positions",),
    clamps_float16=True,
)

DECODER = ENCODER.but(
    "bart.BartDecoder",
    fields={option: f"decoder_{name}" for option, name in _OWN.items()},
    fixed={"causal": True, "cross": True},
    layer_modules={
        **attention("self_attention", "self_attn", _LINEARS),
        **attention("cross_attention", "encoder_attn", _LINEARS),
        "norm2": "encoder_attn_layer_norm",
        "norm3": "final_layer_norm",
    },
    output="BaseModelOutputWithPastAndCrossAttentions",
    clamps_float16=False,
)
