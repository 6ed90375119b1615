"""Another import path for RecurrentCrossFullAttention."""

from .._cross import RecurrentCrossFullAttention

__all__ = ["RecurrentCrossFullAttention"]
