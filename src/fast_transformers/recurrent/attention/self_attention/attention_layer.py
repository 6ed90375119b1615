"""Another import path for RecurrentAttentionLayer."""

from .. import RecurrentAttentionLayer

__all__ = ["RecurrentAttentionLayer"]
