"""Another import path for RecurrentFullAttention."""

from .. import RecurrentFullAttention

__all__ = ["RecurrentFullAttention"]
