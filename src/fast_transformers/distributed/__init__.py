"""Attention over one sequence that is split across the ranks of a process group.

Rank r holds the r-th consecutive piece, of any length, and gets the output for that piece. Every
rank must make the same calls, forward and backward. `group` defaults to all processes. If one rank
has bad arguments, or they differ from the others' in more than length, all raise ValueError.
"""

from ._modules import sequence_parallel
from ._scan import delta_attention, linear_attention
from ._softmax import softmax_attention

__all__ = ["delta_attention", "linear_attention", "sequence_parallel", "softmax_attention"]
