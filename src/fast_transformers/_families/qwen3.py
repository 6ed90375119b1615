"""Qwen3 (Yang et al. 2025): Qwen2 with norms on queries and keys, and Llama's biases."""

from . import qwen2
from .part import Checkpoint

DECODER = qwen2.DECODER.but(
    "qwen3.Qwen3Model",
    fields={"attention_bias": "attention_bias"},
    fixed={"qk_norm": True},
    checkpoint=Checkpoint("qwen3", "Qwen3ForCausalLM"),
)
