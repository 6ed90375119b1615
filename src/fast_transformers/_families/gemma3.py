"""Gemma 3's text model (Gemma Team 2025): Qwen3, with a norm on either side of each branch."""

from . import qwen3
from .part import Files

DECODER = qwen3.DECODER.but(
    "gemma3.Gemma3TextModel",
    fields={"activation": "hidden_activation", "scale_width": "query_pre_attn_scalar"},
    fixed={
        "scales_tokens": True,
        "rounds_scale": True,
        "norm": "rms + 1",
        "norm_pairs": True,
        "rope_by_type": True,
    },
    harmless="final_logit_softcapping",
    only={"attn_logit_softcapping": [None], "use_bidirectional_attention": [False, None]},
    layer_modules={
        "norm1": None,
        "norm1.before": "input_layernorm",
        "norm1.after": "post_attention_layernorm",
        "norm2": None,
        "norm2.before": "pre_feedforward_layernorm",
        "norm2.after": "post_feedforward_layernorm",
    },
    files=Files(
        "gemma3_text",
        "Gemma3ForCausalLM",
        within="gemma3",
        unused=r"(vision_tower|multi_modal_projector)\.",
        only={"final_logit_softcapping": [None]},
    ),
)
