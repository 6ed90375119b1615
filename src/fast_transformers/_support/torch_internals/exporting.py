"""Weights that have no floats in memory, for ONNX files and for traces."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ..private_names import private
from .modes import without_dispatch_modes, without_function_modes
from .tracing import is_exporting

_get_tracer = private("torch._C:_get_tracing_state", lambda: None)
_set_tracer = private("torch._C:_set_tracing_state", lambda _: None)
_TracedModule = private("torch.jit._trace:TracedModule", None)


def in_onnx_export() -> bool:
    """With either exporter: that of torch.export, or the one that traces."""
    # The first test spares everybody else the import of torch.onnx.
    return (is_exporting() or _get_tracer() is not None) and torch.onnx.is_in_onnx_export()


def as_constant(function: Callable[[Tensor], Tensor], weight: Any) -> Tensor:
    """function(weight), on its real values and unseen by the exporter."""
    if hasattr(weight, "fake_mode"):
        made = weight.fake_mode.fake_tensor_converter.meta_converter
        number = next(number for number, x in made.tensor_memo.items() if x is weight)
        weight = next(x for x, found in made.describer.lookup_tensor.items() if found == number)
    state = _get_tracer()
    _set_tracer(None)
    try:
        with without_dispatch_modes(), without_function_modes():
            return function(weight)
    finally:
        _set_tracer(state)


def hide_from_traces(kind: type[Tensor]) -> None:
    """A traced module gets no parameter of this kind, whose memory torch.jit.save would read."""
    if _TracedModule is None:
        return
    theirs = _TracedModule.__init__

    @wraps(theirs)
    def build(self: Any, orig: Any, *args: Any, **kwargs: Any) -> None:
        held = getattr(orig, "_parameters", {})
        others = {name: x for name, x in held.items() if not isinstance(x, kind)}
        if len(others) < len(held):
            members, orig = vars(orig), object.__new__(type(orig))
            vars(orig).update(members, _parameters=others)
        theirs(self, orig, *args, **kwargs)

    _TracedModule.__init__ = build
