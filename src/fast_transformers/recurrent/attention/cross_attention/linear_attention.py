"""Another import path for RecurrentCrossLinearAttention."""

from .. import RecurrentCrossLinearAttention

__all__ = ["RecurrentCrossLinearAttention"]
