"""Keeps autocast away from arithmetic that needs its range or its digits."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .torch_internals.tracing import constant_when_compiling


@constant_when_compiling  # torch 2.9 cannot trace the question.
def _has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Switches autocast off for the device of x, which may be one that has none, such as meta."""
    device = x.device.type
    if _has_autocast(device) and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()
