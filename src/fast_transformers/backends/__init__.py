"""The arithmetic, three times over, and the choice between the three.

A back end is a package with a function `name(call)` for each operator that it implements (see
`calls`), and `name_backward(call, results, gradients, needed)` if that is differentiable. The
latter gets the gradients of the differentiable results (None for zero) and one flag per
differentiable input, and returns the gradients of the flagged inputs, each contiguous and of its
input's shape and dtype.

`SERVES` lists, by operator, the features that its kernel was written for. A call that `needs` any
other is refused, so a new option cannot be ignored by a kernel that has not heard of it.
`refusal(call)` gives any further reason, such as a dtype or a size, or None. The portable back end
has every operator but those that a call composes of others, and refuses nothing.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

NAMES = ("portable", "native", "triton")
AUTOMATIC = ""


# Thread-local rather than a ContextVar, which torch.compile cannot trace.
class _Request(threading.local):
    def __init__(self) -> None:
        self.name = AUTOMATIC


_request = _Request()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's operators on one back end: "portable", "native" or "triton".

    Operators without a kernel in that back end stay portable. A kernel that cannot serve a call
    raises a RuntimeError that says why. A backward pass uses the back end of its forward pass.
    """
    if name not in NAMES:
        raise ValueError(f"Unknown back end {name!r}. Choose from {', '.join(NAMES)}.")
    previous, _request.name = _request.name, name
    try:
        yield
    finally:
        _request.name = previous


def requested() -> str:
    """The name given to the innermost `use_backend`, or AUTOMATIC."""
    return _request.name


@cache
def load(name: str) -> ModuleType:
    """A back end's package, imported on first use."""
    return import_module(f"{__name__}.{name}")


def _unserved(backend: ModuleType, operator: str, call: Any) -> str | None:
    if hasattr(call, "needs") and (missing := call.needs() - backend.SERVES.get(operator, set())):
        return f"it has no kernel for {' or '.join(sorted(missing))}"
    return None


def choose(request: str, operator: str, call: tuple[Any, ...]) -> ModuleType:
    """The back end that will serve a call, whose first field is a tensor."""
    name = request or ("native" if call[0].is_cpu else "portable")
    backend = load(name)
    if name != "portable" and hasattr(backend, operator):
        reason = _unserved(backend, operator, call) or backend.refusal(call)
        if reason is None:
            return backend
        if request:
            raise RuntimeError(f"The {name} back end cannot run this {operator} call: {reason}.")
    return load("portable")
