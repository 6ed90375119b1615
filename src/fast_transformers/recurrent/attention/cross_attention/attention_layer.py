"""Another import path for RecurrentCrossAttentionLayer."""

from .._layers import RecurrentCrossAttentionLayer

__all__ = ["RecurrentCrossAttentionLayer"]
