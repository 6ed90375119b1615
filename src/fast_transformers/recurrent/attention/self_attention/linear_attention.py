"""Another import path for RecurrentLinearAttention."""

from .._scans import RecurrentLinearAttention

__all__ = ["RecurrentLinearAttention"]
