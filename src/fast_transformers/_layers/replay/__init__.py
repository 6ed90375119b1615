"""A module's step as one native call.

A step is so little arithmetic that Python takes most of its time. So the module's own forward runs
once under a recorder, and later steps replay the kernel calls that it made. Whatever could notice
(a hook, a patch, a listener, autograd, a compiler) gets the forward itself, and so does anything
that was not there at the recording, for the sake of its errors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, is_autocast_enabled, is_grad_enabled, nn

from ..._operators.dense import kernels_take
from ..._support.torch_internals.modes import has_function_mode
from ..._support.torch_internals.modules import has_global_hooks
from ..._support.torch_internals.tensors import ordinary
from ..._support.torch_internals.tracing import is_profiling
from ._guard import Guard
from ._recorder import record
from ._recording import PADDING, Recording, flatten

__all__ = ["PADDING", "replayed"]

Step = Callable[[Tensor, Any], tuple[Tensor, Any]]

_MOST_SHAPES = 16
_FREE_ATTEMPTS = 3
_LONGEST_PAUSE = 256  # Steps.


@dataclass
class _Slot:
    """The recording for one shape of input. If making them is in vain, it pauses ever longer."""

    recording: Recording | None = None
    attempts: int = 0
    pause: int = 0


class _Replayer:
    def __init__(self, module: nn.Module) -> None:
        self.owner = id(module)
        self._guard: Guard | None = None
        self._slots: dict[tuple[Any, ...], _Slot] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the module has other weights.

    def run(self, module: nn.Module, step: Step, x: Tensor, state: Any) -> Any:
        inputs, nesting = flatten(x, state)
        if not inputs:
            return None
        key = (x.shape, x.dtype, *nesting)
        if (slot := self._slots.get(key)) is None:
            if len(self._slots) >= _MOST_SHAPES:
                self._slots = {}
            slot = self._slots[key] = _Slot()
        if slot.pause > 0:
            slot.pause -= 1
            return None
        guard = self._guard
        if guard is None or not guard.holds():
            guard = self._guard = Guard(module)
            for other in list(self._slots.values()):
                other.recording = None
        if is_grad_enabled() and any(t.requires_grad for t in (*guard.weights, *inputs)):
            return None
        recording = slot.recording
        if recording is not None and recording.guard is guard and recording.fits(inputs):
            slot.attempts = 0
            return recording.replay(inputs)
        if is_profiling():  # Kernels then go through torch's dispatcher.
            return None
        slot.attempts += 1
        if slot.attempts > _FREE_ATTEMPTS:
            slot.pause = min(2**slot.attempts, _LONGEST_PAUSE)
        if not guard.is_stock:
            return None
        # At once, so that a result does not depend on how many steps came before it.
        result, slot.recording = record(step, x, state, guard)
        return result


def replayed(module: nn.Module, step: Step, x: Tensor, state: Any) -> tuple[Tensor, Any] | None:
    """step(x, state), which must run nothing but `module`. None if the caller has to run it."""
    if state is None or not (isinstance(x, Tensor) and ordinary(x)):
        return None
    if (
        not kernels_take(x)
        or has_function_mode()
        or has_global_hooks()
        or is_autocast_enabled("cpu")
    ):
        return None
    replayer = module.__dict__.get("_replayer")
    if replayer is None or replayer.owner != id(module):
        replayer = module.__dict__["_replayer"] = _Replayer(module)
    result: tuple[Tensor, Any] | None = replayer.run(module, step, x, state)
    return result
