"""Attention for one token at a time. Each class has the constructor of its parallel twin."""

from ...attention_registry import RecurrentAttentionRegistry, RecurrentCrossAttentionRegistry
from ...attention_registry._derive import register_class
from ._cross import RecurrentCrossFullAttention, RecurrentCrossLinearAttention
from ._layers import RecurrentAttentionLayer, RecurrentCrossAttentionLayer
from ._scans import (
    RecurrentDeltaAttention,
    RecurrentGatedLinearAttention,
    RecurrentLinearAttention,
    RecurrentRetentionAttention,
)
from ._softmax import RecurrentFullAttention, RecurrentLocalAttention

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

register_class(RecurrentAttentionRegistry, "full", RecurrentFullAttention)
register_class(RecurrentAttentionRegistry, "local", RecurrentLocalAttention)
register_class(RecurrentAttentionRegistry, "linear", RecurrentLinearAttention)
register_class(RecurrentAttentionRegistry, "causal-linear", RecurrentLinearAttention)
register_class(RecurrentAttentionRegistry, "retention", RecurrentRetentionAttention)
register_class(RecurrentAttentionRegistry, "gated-linear", RecurrentGatedLinearAttention)
register_class(RecurrentAttentionRegistry, "delta", RecurrentDeltaAttention)
register_class(RecurrentCrossAttentionRegistry, "full", RecurrentCrossFullAttention)
register_class(RecurrentCrossAttentionRegistry, "linear", RecurrentCrossLinearAttention)
