"""Where a backward pass stands, and what it hands over."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.module_tracker import ModuleTracker

from ..private_names import FAULTS, private
from .tensors import is_zero_flag
from .tracing import is_transformed

_faults = FAULTS["torch"]
#: What the first checkpoint has found wrong. It changes no kernel, since some may have run by then.
late_faults: list[str] = []
_is_legacy_batched = private("torch._C._functorch:is_legacy_batchedtensor", lambda _: True)
_queue_callback = private("torch.autograd:Variable._execution_engine.queue_callback", None)
private("torch._C:_FunctionBase._sequence_nr", None)
#: The autograd node whose backward is running in this thread, or None.
current_node = private("torch._C:_current_autograd_node", lambda: None)


class _Idle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, ask: Callable[[], object]) -> object:
        return ask()


def _in_forward(ask: Callable[[], object]) -> object:
    return _Idle.apply(ask)  # type: ignore[no-untyped-call]


def _finds_hooks(top: Any) -> bool:
    with saved_tensors_hooks(id, repr):  # type: ignore[arg-type]
        return bool(top(True) == (id, repr))


#: Each thread numbers its autograd nodes in the order in which it makes them.
next_node: Callable[[], int] = private(
    "torch._C._autograd:_get_sequence_nr", lambda: 0, lambda ask: ask() + 1 == _in_forward(ask)
)
push_hooks = private("torch._C._autograd:_push_saved_tensors_default_hooks", None)
pop_hooks = private("torch._C._autograd:_pop_saved_tensors_default_hooks", None)
#: The innermost pair of hooks on saved tensors, or None.
top_hooks = private(
    "torch._C._autograd:_top_saved_tensors_default_hooks", lambda _: None, _finds_hooks
)
#: Whether forward-mode AD is allowed, which it is not in a Function's forward.
has_tangents = private(
    "torch._C:_is_fwd_grad_enabled", lambda: True, lambda ask: _in_forward(ask) is False
)


class _Thread(threading.local):
    #: Whether a `Lookout` has allowed forward-mode AD again, within a Function's forward.
    hides_function = False


this_thread = _Thread()


def batched(*gradients: Tensor | None) -> bool:
    """True if a backward pass is mapped over several gradients, as by `is_grads_batched`."""
    return is_transformed() or any(x is not None and _is_legacy_batched(x) for x in gradients)


def materialised(gradient: Tensor | None) -> Tensor | None:
    """Autograd may hand over a gradient whose zeros or whose sign are only a flag."""
    return None if gradient is None or is_zero_flag(gradient) else gradient.to_dense().resolve_neg()


def recomputing_node() -> int | None:
    """The number of the autograd node for which a forward is being repeated, if one is.

    Where torch does not tell the number, it is −1.
    """
    if _faults or late_faults:
        return -1 if ModuleTracker().is_bw else None
    node = current_node()
    return None if node is None else int(node._sequence_nr())


def in_function() -> bool:
    """Whether the forward of an autograd Function is running."""
    is_inside = this_thread.hides_function or not has_tangents()
    return is_inside and not torch.is_inference_mode_enabled()


def in_checkpoint() -> bool:
    """A checkpoint either hooks the saved tensors, or is the forward of an autograd Function."""
    if _faults or late_faults or current_node() is not None:
        return True
    return in_function() or (top_hooks(True) is not None and not torch.is_inference_mode_enabled())


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the current backward pass ends. No public hook fires then."""
    if _queue_callback is not None:
        _queue_callback(callback)
