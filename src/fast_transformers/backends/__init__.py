"""The arithmetic, three times over, and the choice between the three.

A back end is a package of functions named after the operators that it implements (the portable
one has them all, and is their specification), and `refusal(operator, *arguments)`, which says why
it cannot serve a call, or None.
"""

import threading
from collections.abc import Callable, Iterator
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


def choose(request: str, operator: str, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """The function that will serve a call. Its first argument is a tensor."""
    name = request or ("native" if arguments[0].is_cpu else "portable")
    backend = load(name)
    kernel: Callable[..., Any] | None = getattr(backend, operator, None)
    if kernel is not None:
        reason = backend.refusal(operator, *arguments)
        if reason is None:
            return kernel
        if request:
            raise RuntimeError(f"The {name} back end cannot run this {operator} call: {reason}.")
    kernel = getattr(load("portable"), operator)
    return kernel
