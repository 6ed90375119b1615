"""Constants for an ONNX file, computed from weights that its exporter has hidden."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .modes import without_dispatch_modes, without_function_modes
from .tracing import is_exporting


def in_onnx_export() -> bool:
    """With either exporter: that of torch.export, or the one that traces."""
    # The first test spares everybody else the import of torch.onnx.
    return (is_exporting() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


def as_constant(function: Callable[[Tensor], Tensor], weight: Any) -> Tensor:
    """function(weight), on its real values and unseen by the exporter."""
    if hasattr(weight, "fake_mode"):
        made = weight.fake_mode.fake_tensor_converter.meta_converter
        number = next(number for number, x in made.tensor_memo.items() if x is weight)
        weight = next(x for x, found in made.describer.lookup_tensor.items() if found == number)
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        with without_dispatch_modes(), without_function_modes():
            return function(weight)
    finally:
        torch._C._set_tracing_state(state)
