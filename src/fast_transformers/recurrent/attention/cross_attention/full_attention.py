"""Another import path for RecurrentCrossFullAttention."""

from .. import RecurrentCrossFullAttention

__all__ = ["RecurrentCrossFullAttention"]
