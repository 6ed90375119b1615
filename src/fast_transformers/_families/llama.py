"""Llama (Touvron et al. 2023), and the many models that use its class."""

from .links import attention
from .part import Files, Part

DECODER = Part(
    "llama.LlamaModel",
    fields={
        "width": "hidden_size",
        "depth": "num_hidden_layers",
        "heads": "num_attention_heads",
        "trained_length": "max_position_embeddings",
        "vocabulary": "vocab_size",
        "kv_heads": "num_key_value_heads",
        "head_width": "head_dim",
        "attention_bias": "attention_bias",
        "layer_types": "layer_types",
        "rope": "rope_parameters",
        "hidden": "intermediate_size",
        "activation": "hidden_act",
        "hidden_bias": "mlp_bias",
        "eps": "rms_norm_eps",
        "weight_dropout": "attention_dropout",
    },
    fixed={"causal": True, "gated": True, "hidden_bias": False, "norm": "rms", "norm_first": True},
    harmless="pretraining_tp",
    # Its layers have no window, but with this field its cache would have one.
    only={"sliding_window": [None], "rope_interleaved": [False]},
    modules={"embedding.tokens": "embed_tokens", "stack.norm": "norm"},
    layers="layers",
    layer_modules={
        "norm1": "input_layernorm",
        **attention("attention", "self_attn", "q_proj k_proj v_proj o_proj"),
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        "norm2": "post_attention_layernorm",
        "feed_forward.gate": "mlp.gate_proj",
        "feed_forward.up": "mlp.up_proj",
        "feed_forward.down": "mlp.down_proj",
    },
    output="BaseModelOutputWithPast",
    files=Files("llama", "LlamaForCausalLM"),
)
