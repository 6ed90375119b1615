"""Telling one activation checkpoint from another, by its traces in autograd's state."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..private_names import FAULTS, first_fault, private
from .backward import (
    has_tangents,
    late_faults,
    next_node,
    pop_hooks,
    push_hooks,
    recomputing_node,
    this_thread,
    top_hooks,
)
from .modes import without_any_mode

_faults = FAULTS["torch"]
_allow_tangents = private("torch._C:_set_fwd_grad_enabled", None)


def unpack_hooks() -> list[Callable[..., Any]]:
    """The hooks on saved tensors, the innermost first. Each lives as long as a tensor needs it."""
    stack = []
    while not _faults and (pair := top_hooks(True)) is not None:  # torch shows only the top.
        stack.append(pair)
        pop_hooks()
    for pair in reversed(stack):
        push_hooks(*pair)
    return [unpack for _, unpack in stack]


def unpack_hooks_of(node: Any) -> list[Callable[..., Any]]:
    """Those under which a node saved its tensors. Empty in torch 2.9, which does not tell."""
    found = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    saved = [y for x in found for y in (x if isinstance(x, tuple) else [x])]
    return [hook for x in saved if (hook := getattr(x, "unpack_hook", None)) is not None]


def random_state() -> int:
    """A hash of the state of torch's generator, which a checkpoint restores."""
    with without_any_mode():
        return hash(torch.get_rng_state().numpy().tobytes())


class Lookout:
    """Tells whether a checkpoint that began within its `with` block is running."""

    def __enter__(self) -> "Lookout":
        self._hooks, self._hid = top_hooks(True), this_thread.hides_function
        self._in_function = self.sees_function()
        if self._in_function:  # So that a further Function shows, by switching it off again.
            this_thread.hides_function = True
            _allow_tangents(True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._in_function:
            this_thread.hides_function = self._hid
            _allow_tangents(False)

    def sees_function(self) -> bool:
        return not has_tangents() and not torch.is_inference_mode_enabled()

    def sees_hooks(self) -> bool:
        return bool(top_hooks(True) != self._hooks)

    def disarm_hooks(self) -> None:
        """Those checkpoints keep the tensors that are saved from now on, and repeat no more."""
        count = 0
        while self.sees_hooks():
            pop_hooks()
            count += 1
        for _ in range(count):  # Each will pop one at its end.
            push_hooks(Tensor.detach, lambda x: x)


def numbering_fault() -> str | None:
    """Why a recomputation cannot be traced to its first pass, if it cannot."""
    return first_fault("torch") or _backward_fault()


@cache
def _backward_fault() -> str | None:
    """Not checked at import: after a backward pass, a process with a GPU can no longer fork."""

    def knows_its_node() -> bool:
        x, found = torch.zeros((), requires_grad=True, device="cpu"), []
        y, expected = -x, [next_node() - 1]
        y.register_hook(lambda _: found.append(recomputing_node()))
        y.backward()
        return found == expected

    with ThreadPoolExecutor(1) as fresh:  # No mode and no hook of the caller's holds there.
        check = fresh.submit(knows_its_node)
    if check.exception() is None and check.result():
        return None
    late_faults.append("torch._C._current_autograd_node behaves otherwise than we know it to")
    return late_faults[0]
