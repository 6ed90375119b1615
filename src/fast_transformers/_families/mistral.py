"""Mistral (Jiang et al. 2023): Llama without biases, and with one window for all layers or none."""

from . import llama
from .part import Files
from .plan import FULL, SLIDING

DECODER = llama.DECODER.but(
    "mistral.MistralModel",
    fields={"window": "sliding_window", "attention_bias": None, "hidden_bias": None},
    fixed={"attention_bias": False},
    only={"sliding_window": None, "layer_types": [None]},
    layer_types=(FULL, SLIDING),
    files=Files("mistral", "MistralForCausalLM"),
)
