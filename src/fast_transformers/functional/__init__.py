"""Attention as functions: tensors in, tensors out.

N batch, L queries, S keys, H query heads, G key and value heads, E query and key width, D value
width. Tensors may have any strides. G divides H: query head h uses key head h // (H / G).
A query with no allowed key gives zeros and zero gradients.
"""

from .delta import delta_attention
from .linear import linear_attention
from .sdpa import scaled_dot_product_attention
from .softmax import softmax_attention

__all__ = [
    "delta_attention",
    "linear_attention",
    "scaled_dot_product_attention",
    "softmax_attention",
]
