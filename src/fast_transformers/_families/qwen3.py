"""Qwen3 (Yang et al. 2025): Qwen2 with norms on queries and keys, and Llama's biases."""

from . import qwen2
from .part import Files

DECODER = qwen2.DECODER.but(
    "qwen3.Qwen3Model",
    fields={"attention_bias": "attention_bias"},
    fixed={"qk_norm": True},
    files=Files("qwen3", "Qwen3ForCausalLM", window_switch="use_sliding_window"),
)
