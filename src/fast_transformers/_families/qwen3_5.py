"""Qwen3.5's text model: Gated DeltaNet layers, and some of softmax attention with a gate."""

from . import llama
from .links import QKV, Their
from .part import Files
from .plan import DELTA, FULL

_INNER = "attention.inner_attention"

DECODER = llama.DECODER.but(
    "qwen3_5.Qwen3_5TextModel",
    fields={
        "hidden_bias": None,
        "delta_heads": "linear_num_key_heads",
        "delta_value_heads": "linear_num_value_heads",
        "delta_key_width": "linear_key_head_dim",
        "delta_value_width": "linear_value_head_dim",
        "delta_taps": "linear_conv_kernel_dim",
    },
    fixed={"qk_norm": True, "gates_attention": True, "partial_rope": True},
    only={"attn_output_gate": [True], "hidden_act": ["silu", "swish"]},
    layer_types=(FULL, DELTA),
    modules={"stack.norm": Their("norm", plus_one=True)},
    layer_modules={
        "norm1": Their("input_layernorm", plus_one=True),
        "norm2": Their("post_attention_layernorm", plus_one=True),
        "attention.query_projection": None,
        (QKV[0], f"{_INNER}.gate_projection"): Their("self_attn.q_proj", by_head=True),
        "attention.query_norm": Their("self_attn.q_norm", plus_one=True),
        "attention.key_norm": Their("self_attn.k_norm", plus_one=True),
    },
    delta_modules={
        QKV: "linear_attn.in_proj_qkv",
        _INNER: "linear_attn",  # A_log and dt_bias.
        f"{_INNER}.convolution": Their("linear_attn.conv1d", has_middle_axis=True),
        f"{_INNER}.beta_projection": "linear_attn.in_proj_b",
        f"{_INNER}.decay_projection": "linear_attn.in_proj_a",
        f"{_INNER}.gate_projection": "linear_attn.in_proj_z",
        f"{_INNER}.norm": "linear_attn.norm",
        "attention.out_projection": "linear_attn.out_proj",
    },
    is_borrowed=False,  # Its q_proj interleaves two of our Linears.
    files=Files(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        within="qwen3_5",
        # The vision tower, and the layers that draft further tokens.
        unused=r"(visual|mtp)\.|.*rotary_emb\.inv_freq",
    ),
)
