"""When to record, and when to replay."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, is_autocast_enabled

from .. import backends
from .._support.torch_internals.modes import function_modes
from .._support.torch_internals.tensors import ordinary, recorded
from .._support.torch_internals.tracing import is_profiling
from ..backends import native
from ._recorder import record
from ._recording import Recording

_MOST_KEYS = 64
_FREE_ATTEMPTS = 3
_LONGEST_PAUSE = 256  # Calls.


def may_replay() -> bool:
    """Whether nothing around this call could tell, or change, which kernels it runs."""
    return (
        ordinary()
        and not function_modes()
        and not is_autocast_enabled("cpu")
        and backends.requested() in (backends.AUTOMATIC, "native")
        and not native.unavailable()
    )


@dataclass
class Slot:
    """The recording for one kind of call. If making them is in vain, it pauses ever longer."""

    pause: int
    attempts: int = 0
    recording: Recording | None = None

    def count_attempt(self) -> None:
        self.attempts += 1
        if self.attempts > _FREE_ATTEMPTS:
            self.pause = min(2**self.attempts, _LONGEST_PAUSE)


class Replayer:
    """The recordings of one piece of code. It lets `wait` calls of a kind pass before the first."""

    def __init__(self, wait: int) -> None:
        self._wait = wait
        self._slots: dict[Hashable, Slot] = {}

    def forget(self) -> None:
        for slot in list(self._slots.values()):
            slot.recording = None

    def run(
        self,
        key: Hashable,
        code: Callable[[list[Tensor]], Any],
        inputs: list[Tensor],
        weights: Sequence[Tensor] = (),
    ) -> Any:
        """code(inputs), or None if the caller has to run it. It may read no tensors but these."""
        if (slot := self._slots.get(key)) is None:
            if len(self._slots) >= _MOST_KEYS:
                self._slots = {}
            slot = self._slots[key] = Slot(self._wait)
        if slot.pause > 0 or recorded(*inputs, *weights):
            slot.pause -= slot.pause > 0
            return None
        if (recording := slot.recording) is not None and recording.fits(inputs):
            slot.attempts = 0
            return recording.replay(inputs)
        if is_profiling():  # Kernels then go through torch's dispatcher.
            return None
        slot.count_attempt()
        result, slot.recording = record(code, inputs, weights)
        return result
