"""Attention for one token at a time. Each class has the constructor of its parallel twin."""

from ...attention_registry import RecurrentAttentionRegistry, RecurrentCrossAttentionRegistry
from ...attention_registry.derive import register_class
from ._cross import RecurrentCrossFullAttention, RecurrentCrossLinearAttention
from ._layers import RecurrentAttentionLayer, RecurrentCrossAttentionLayer
from ._named import (
    RecurrentDeltaAttention,
    RecurrentFullAttention,
    RecurrentGatedLinearAttention,
    RecurrentLinearAttention,
    RecurrentLocalAttention,
    RecurrentRetentionAttention,
)
from .stepping import register_steps

__all__ = [
    "RecurrentAttentionLayer",
    "RecurrentCrossAttentionLayer",
    "RecurrentCrossFullAttention",
    "RecurrentCrossLinearAttention",
    "RecurrentDeltaAttention",
    "RecurrentFullAttention",
    "RecurrentGatedLinearAttention",
    "RecurrentLinearAttention",
    "RecurrentLocalAttention",
    "RecurrentRetentionAttention",
]

register_steps()
register_class(RecurrentAttentionRegistry, "linear", RecurrentLinearAttention)
register_class(RecurrentCrossAttentionRegistry, "full", RecurrentCrossFullAttention)
register_class(RecurrentCrossAttentionRegistry, "linear", RecurrentCrossLinearAttention)
