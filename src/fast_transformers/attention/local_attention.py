"""Softmax attention in a sliding window."""

from ._softmax import LocalWindow, ParallelSoftmax


class LocalAttention(LocalWindow, ParallelSoftmax):
    """Softmax over the `local_context` keys around each query: O(L · local_context).

    An even window sees one more key behind than ahead. The other options are FullAttention's.

        local_context = 4:    1 1 . . .
                              1 1 1 . .
                              1 1 1 1 .
                              . 1 1 1 1
                              . . 1 1 1
    """
