"""Another import path for RecurrentFullAttention."""

from .._softmax import RecurrentFullAttention

__all__ = ["RecurrentFullAttention"]
