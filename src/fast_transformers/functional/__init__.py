"""Attention as functions: tensors in, tensors out.

N batch, L queries, S keys, H query heads, G key and value heads, E query and key width, D value
width. Tensors may have any strides. G divides H: query head h uses key head h // (H / G).
A query with no allowed key gives zeros and zero gradients.
"""

from ._scan import delta_attention, linear_attention
from ._softmax import softmax_attention

__all__ = ["delta_attention", "linear_attention", "softmax_attention"]
