"""Every operator in plain PyTorch, for any device and dtype, in memory linear in the length."""

from ._autograd import differentiate, flagged
from ._scan import scan, scan_backward
from ._selection import hash_bits, kmeans, top_keys
from ._softmax import softmax, softmax_backward, softmax_weights

__all__ = [
    "differentiate",
    "flagged",
    "hash_bits",
    "kmeans",
    "scan",
    "scan_backward",
    "softmax",
    "softmax_backward",
    "softmax_weights",
    "top_keys",
]
