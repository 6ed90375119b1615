"""Softmax attention (Vaswani et al. 2017)."""

from ._softmax import ParallelSoftmax


class FullAttention(ParallelSoftmax):
    """y_i = Σ_j softmax_j(softmax_temp · q_i·k_j) v_j over the allowed keys: O(L · S) time.

    The L × S weights are held only while somebody listens for an AttentionEvent.

    Args:
        softmax_temp: Multiplies the scores. None or 0 means 1/√E.
        attention_dropout: The rate at which normalised weights are dropped in training.
        event_dispatcher: A dispatcher, or the name of one.
    """
