"""Another import path for RecurrentCrossLinearAttention."""

from .._cross import RecurrentCrossLinearAttention

__all__ = ["RecurrentCrossLinearAttention"]
