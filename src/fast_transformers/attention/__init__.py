"""AttentionLayer, which owns the projections, and the inner attentions that it can hold."""

from ..attention_registry import AttentionRegistry
from ..attention_registry._derive import register_class
from .full_attention import FullAttention
from .local_attention import LocalAttention

__all__ = [
    "FullAttention",
    "LocalAttention",
]

register_class(AttentionRegistry, "full", FullAttention)
register_class(AttentionRegistry, "local", LocalAttention)
