"""Another import path for RecurrentCrossAttentionLayer."""

from .. import RecurrentCrossAttentionLayer

__all__ = ["RecurrentCrossAttentionLayer"]
