"""Qwen2 (Yang et al. 2024): Llama with biases on queries, keys and values. Layers may slide."""

from . import llama
from .part import Files
from .plan import FULL, SLIDING

DECODER = llama.DECODER.but(
    "qwen2.Qwen2Model",
    fields={"window": "sliding_window", "attention_bias": None, "hidden_bias": None},
    fixed={"attention_bias": "qkv"},
    harmless="use_sliding_window max_window_layers",
    only={"sliding_window": None},
    layer_types=(FULL, SLIDING),
    files=Files("qwen2", "Qwen2ForCausalLM", window_switch="use_sliding_window"),
)
