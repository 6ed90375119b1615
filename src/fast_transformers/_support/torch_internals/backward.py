"""Where a backward pass stands, and what it hands over."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import is_legacy_batchedtensor


def batched(*gradients: Tensor | None) -> bool:
    """True if a backward pass is mapped over several gradients, as by `is_grads_batched`."""
    return _are_functorch_transforms_active() or any(
        x is not None and is_legacy_batchedtensor(x) for x in gradients
    )


def materialised(gradient: Tensor | None) -> Tensor | None:
    """Autograd may hand over a gradient whose zeros or whose sign are only a flag."""
    return None if gradient is None or gradient._is_zerotensor() else gradient.resolve_neg()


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
