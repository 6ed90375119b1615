"""The attention types that builders know by name, and the specs of their options."""

from .registry import AttentionRegistry, RecurrentAttentionRegistry, RecurrentCrossAttentionRegistry
from .spec import Bool, Callable, Choice, EventDispatcherInstance, Float, Int, Optional, Spec

__all__ = [
    "AttentionRegistry",
    "Bool",
    "Callable",
    "Choice",
    "EventDispatcherInstance",
    "Float",
    "Int",
    "Optional",
    "RecurrentAttentionRegistry",
    "RecurrentCrossAttentionRegistry",
    "Spec",
]
