"""Where a backward pass stands, and what it hands over."""

import inspect
from collections.abc import Callable
from types import CodeType

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import function
from torch.utils import checkpoint


def batched(*gradients: Tensor | None) -> bool:
    """True if a backward pass is mapped over several gradients, as by `is_grads_batched`."""
    return _are_functorch_transforms_active() or any(
        x is not None and is_legacy_batchedtensor(x) for x in gradients
    )


def materialised(gradient: Tensor | None) -> Tensor | None:
    """Autograd may hand over a gradient whose zeros or whose sign are only a flag."""
    return (
        None if gradient is None or gradient._is_zerotensor() else gradient.to_dense().resolve_neg()
    )


def recomputing_node() -> int | None:
    """The number of the autograd node for which a forward is being repeated, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def next_node() -> int:
    """Autograd numbers its nodes in the order in which it makes them."""
    return torch._C._autograd._get_sequence_nr()


def in_checkpoint() -> bool:
    """A checkpoint either hooks the saved tensors, or is the forward of an autograd Function."""
    if recomputing_node() is not None:
        return True
    if torch.is_inference_mode_enabled():
        return False
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None or not torch._C._is_fwd_grad_enabled()


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the current backward pass ends. No public hook fires then."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def checkpoints(since: CodeType | None = None) -> tuple[object | None, list[object]]:
    """The checkpoint that is being repeated, and those within it that run for the first time.

    Only the call stack tells. The search ends at a frame of the code `since`.
    """
    starting: list[object] = []
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not since:
        code, caller = frame.f_code, frame.f_back
        if code.co_filename == checkpoint.__file__ and code.co_name == "unpack_hook":
            return frame.f_locals.get("frame"), starting
        if code.co_filename == checkpoint.__file__ and code.co_name == "checkpoint":
            if (steps := frame.f_locals.get("gen")) is not None:
                starting.append(steps.gi_frame.f_locals["new_frame"])
        elif (
            caller is not None
            and caller.f_code.co_filename == function.__file__
            and code.co_argcount
        ):
            context = frame.f_locals.get(code.co_varnames[0])
            if context is torch._C._current_autograd_node() and context is not None:
                return context, starting
            if isinstance(context, function.FunctionCtx):
                starting.append(context)
        frame = caller
    return None, starting
