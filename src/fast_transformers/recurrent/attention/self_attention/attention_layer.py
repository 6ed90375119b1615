"""Another import path for RecurrentAttentionLayer."""

from .._layers import RecurrentAttentionLayer

__all__ = ["RecurrentAttentionLayer"]
