"""Another import path for RecurrentLinearAttention."""

from .. import RecurrentLinearAttention

__all__ = ["RecurrentLinearAttention"]
