"""A checkpoint must repeat a forward as it first ran, whatever has been changed since.

Each checkpointed call is noted with the number of the next autograd node. A recomputation runs for
one node. That is a reentrant checkpoint itself, made just before its calls, or else it lies within
the checkpoint, after them. Each thread counts for itself, so the random state decides between them.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..._support.torch_internals import checkpoints
from ..._support.torch_internals.backward import (
    current_node,
    in_checkpoint,
    in_function,
    next_node,
    recomputing_node,
)

_Value = TypeVar("_Value")

#: Calls that are remembered. Older ones count as having had the setting of the last one forgotten.
LIMIT = 1024


@dataclass(eq=False)
class _Call:
    setting: Any
    random_state: int | None = None
    in_function: bool = False
    #: The call can be repeated while one of these lives: its hooks on saved tensors, or else the
    #: node of its Function, which is known only from the first recomputation on.
    hooks: list[weakref.ref[Any]] = field(default_factory=list)
    function: weakref.ref[Any] | None = None
    drew: bool = False  # Random numbers.
    node: int = field(default_factory=next_node)
    thread: threading.Thread = field(default_factory=threading.current_thread)

    def waits(self) -> bool:
        owners = [self.function] if self.function else self.hooks
        return not owners or any(owner() is not None for owner in owners)

    def shares_checkpoint(self, other: "_Call") -> bool:
        if self.in_function or other.in_function:
            return (self.thread, self.node) == (other.thread, other.node)
        return self.hooks[:1] == other.hooks[:1]


class FirstPass(Generic[_Value]):
    """Remembers a setting for each checkpointed call, as long as that can be repeated."""

    def __init__(self, on_end: Callable[[], Any] = lambda: None) -> None:
        self._calls: list[_Call] = []
        self._earlier: _Call | None = None  # Stands for all calls before those.
        self._on_end = lambda _: on_end()
        self._lock = threading.Lock()

    def start(self, before: _Value) -> None:
        """Says what the setting was in the forwards that have run so far."""
        self._earlier = _Call(before)

    def awaited(self) -> list[_Value]:
        """The settings that a recomputation may still ask for."""
        return [x.setting for x in (self._earlier, *self._calls) if x is not None and x.waits()]

    def same(self, now: _Value) -> _Value:
        """`now`, or in a recomputation the setting of the first pass."""
        if not in_checkpoint():
            return now
        return self._note(now).setting  # type: ignore[no-any-return]

    @contextmanager
    def same_during(self, now: _Value) -> Iterator[_Value]:
        """`same`, in a checkpoint, around a call that may draw random numbers."""
        call = self._note(now)
        yield call.setting
        call.drew = checkpoints.random_state() != call.random_state

    def _note(self, now: _Value) -> _Call:
        hooks = [weakref.ref(x, self._on_end) for x in checkpoints.unpack_hooks()]
        call = _Call(now, checkpoints.random_state(), in_function(), hooks)
        fault, node = checkpoints.numbering_fault(), recomputing_node()
        with self._lock:
            if node is not None or len(self._calls) >= LIMIT:
                self._calls = [x for x in self._calls if x.waits()]
            if len(self._calls) >= LIMIT:
                self._earlier, *self._calls = self._calls[LIMIT // 2 :]
            if node is not None:
                call.setting = self._only_setting(now, fault) if fault else self._recall(call, node)
            if hooks or call.in_function or (fault and node is None):
                self._calls.append(call)  # Also in a recomputation: checkpoints nest.
        return call

    def _recall(self, again: _Call, number: int) -> Any:
        node = current_node()
        is_function = isinstance(node, BackwardCFunction)
        if not (is_function or again.hooks):  # A hook on a gradient has called, not a checkpoint.
            return again.setting
        hooks = checkpoints.unpack_hooks_of(node) if again.hooks else []
        calls = [x for x in self._calls if any(hook() in hooks for hook in x.hooks)]
        if not calls:
            calls = [x for x in self._calls if _may_be_repeated(x, again, node, number)]
            if self._earlier is not None and number < self._earlier.node:
                calls.append(self._earlier)
        if not calls:
            return (self._earlier or again).setting
        first = _nearest(calls, again, number, is_function)
        together = [x for x in calls if x.shares_checkpoint(first)]
        for call in together:
            if is_function and call.in_function and not call.hooks:
                call.function = call.function or weakref.ref(node, self._on_end)
        # What the checkpointed code sets by itself, it has set again.
        if any(x.setting is again.setting for x in together):
            return again.setting
        return together[0].setting

    def _only_setting(self, now: _Value, fault: str) -> Any:
        settings = [x.setting for x in self._calls] or self.awaited() or [now]
        first = settings[0]
        if all(
            x is first or (Tensor not in (type(x), type(first)) and x == first) for x in settings
        ):
            return first
        raise RuntimeError(
            f"A forward is being recomputed, but how it first ran is unknown, because {fault}. "
            "Turn checkpointing off, or install another release of torch."
        )


def _may_be_repeated(call: _Call, again: _Call, node: object, number: int) -> bool:
    if call.function is not None:
        return call.function() is node
    is_reentrant = call.in_function and isinstance(node, BackwardCFunction) and call.node > number
    if not is_reentrant and not (call.hooks and again.hooks):
        return False
    # Whoever draws must restore the random state, or has wrong gradients in torch too.
    is_own = bool(call.hooks) and call.thread is again.thread
    return is_own or not call.drew or call.random_state == again.random_state


def _nearest(calls: list[_Call], again: _Call, node: int, is_function: bool) -> _Call:
    def begins_it(call: _Call) -> bool:
        return call.function is not None or (
            is_function and call.in_function and call.node == node + 1
        )

    def distance(call: _Call) -> tuple[bool, bool, int]:
        return not begins_it(call), call.node > node, abs(call.node - node)

    threads = dict.fromkeys(call.thread for call in calls)
    nearest = [min((x for x in calls if x.thread is one), key=distance) for one in threads]
    return max(
        nearest,
        key=lambda x: (
            begins_it(x),
            x.random_state == again.random_state,
            x.thread is again.thread,
        ),
    )
