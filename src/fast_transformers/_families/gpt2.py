"""GPT-2 (Radford et al. 2019)."""

from .links import QKV
from .part import Files, Part

DECODER = Part(
    "gpt2.GPT2Model",
    fields={
        "width": "n_embd",
        "depth": "n_layer",
        "heads": "n_head",
        "trained_length": "n_positions",
        "vocabulary": "vocab_size",
        "learned_positions": "n_positions",
        "is_scaled": "scale_attn_weights",
        "scales_by_depth": "scale_attn_by_inverse_layer_idx",
        "hidden": "n_inner",
        "activation": "activation_function",
        "eps": "layer_norm_epsilon",
        "input_dropout": "embd_pdrop",
        "weight_dropout": "attn_pdrop",
        "attention_dropout": "resid_pdrop",
        "network_dropout": "resid_pdrop",
    },
    fixed={"causal": True, "norm_first": True, "types_are_tokens": True},
    harmless="""summary_type summary_use_proj summary_activation summary_proj_to_labels
        summary_first_dropout reorder_and_upcast_attn""",
    modules={"embedding.tokens": "wte", "embedding.positions": "wpe", "stack.norm": "ln_f"},
    layers="h",
    layer_modules={
        "norm1": "ln_1",
        QKV: "attn.c_attn",
        "attention.out_projection": "attn.c_proj",
        "norm2": "ln_2",
        "feed_forward.up": "mlp.c_fc",
        "feed_forward.down": "mlp.c_proj",
    },
    is_transposed=True,
    output="BaseModelOutputWithPastAndCrossAttentions",
    files=Files(
        "gpt2",
        "GPT2LMHeadModel",
        prefix="transformer",
        freezes_padding=False,
        unused=r".*\.attn\.(masked_)?bias$",  # Older checkpoints hold their causal masks.
    ),
)
