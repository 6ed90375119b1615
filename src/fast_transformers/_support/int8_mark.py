"""Who has asked for attention in int8: a module, by an attribute that copies keep, or a thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from .torch_internals.tensors import recorded
from .torch_internals.tracing import is_exporting, needs_plain_torch

MARK = "_int8_attention"


class _Request(threading.local):
    def __init__(self) -> None:
        self.is_on = False


_request = _Request()


@contextmanager
def multiplying_caches(is_on: bool) -> Iterator[None]:
    """Has int8 caches multiplied as bytes. Otherwise a stored one gives what it always gave."""
    previous, _request.is_on = _request.is_on, is_on
    try:
        yield
    finally:
        _request.is_on = previous


def multiplies_caches() -> bool:
    return _request.is_on


def is_marked(module: nn.Module) -> bool:
    return MARK in vars(module)


def set_mark(module: nn.Module, is_on: bool = True) -> None:
    if is_on:
        vars(module)[MARK] = True
    else:
        vars(module).pop(MARK, None)


def leave_to_counterpart(module: nn.Module) -> None:
    """The module keeps its mark for a counterpart to read, but itself attends in floats."""
    if is_marked(module):
        vars(module)[MARK] = False


def attends_in_int8(module: nn.Module, *tensors: Tensor | None) -> bool:
    """Bytes have no gradient, so training, transforms and exported graphs stay in floats."""
    if not vars(module).get(MARK) or module.training:
        return False
    return not (recorded(*tensors) or needs_plain_torch() or is_exporting())
