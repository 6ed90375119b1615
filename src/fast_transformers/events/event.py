"""What modules report. Tensors stay attached to the autograd graph."""

from typing import Any

from torch import Tensor


class Event:
    """Something that happened in the module `source`."""

    def __init__(self, source: Any) -> None:
        self.source = source


class QKVEvent(Event):
    """The (N, L, H, ·) queries, keys and values that an AttentionLayer is about to attend with."""

    def __init__(self, source: Any, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        super().__init__(source)
        self.queries = queries
        self.keys = keys
        self.values = values


class AttentionEvent(Event):
    """The weights of full attention, after dropout.

    They are (N, H, L, S); in a recurrent step (N, H, T) for self and (N, S, H) for cross attention.
    """

    def __init__(self, source: Any, attention_matrix: Tensor) -> None:
        super().__init__(source)
        self.attention_matrix = attention_matrix


class IntermediateOutput(Event):
    """The output of one layer of the stack `source`."""

    def __init__(self, source: Any, x: Tensor) -> None:
        super().__init__(source)
        self.x = x
