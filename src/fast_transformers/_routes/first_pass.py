"""A checkpoint must repeat a forward as it first ran, whatever has been changed since."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary, finalize

from .._support.torch_internals.backward import (
    checkpoints,
    in_checkpoint,
    next_node,
    recomputing_node,
)

_Value = TypeVar("_Value")


class FirstPass(Generic[_Value]):
    """Remembers a setting for each checkpoint that ran under it, as long as that lives."""

    def __init__(self, on_end: Callable[[], Any] | None = None) -> None:
        self.waiting: WeakKeyDictionary[Any, _Value] = WeakKeyDictionary()
        self._on_end = on_end
        self._start: tuple[int, int, _Value] | None = None

    def start(self, before: _Value) -> None:
        """Says what the setting was in the forwards that have run so far."""
        self._start = threading.get_ident(), next_node(), before

    def same(self, now: _Value) -> _Value:
        """`now`, or in a recomputation the setting of the first pass."""
        if not in_checkpoint():
            return now
        repeated, starting = checkpoints()
        if repeated is not None and repeated in self.waiting:
            now = self.waiting[repeated]
        elif self._start is not None and (node := recomputing_node()) is not None:
            thread, first_node, before = self._start  # Each thread numbers its own nodes.
            now = before if thread == threading.get_ident() and node < first_node else now
        for checkpoint in starting:
            if checkpoint not in self.waiting and self._on_end is not None:
                finalize(checkpoint, self._on_end).atexit = False
            self.waiting[checkpoint] = now
        return now
