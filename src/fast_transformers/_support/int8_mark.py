"""How a module remembers `quantize(attention=True)`. Copies and pickles keep its attribute."""

from torch import Tensor, nn

from .torch_internals.tensors import recorded
from .torch_internals.tracing import is_exporting, needs_plain_torch

MARK = "_int8_attention"


def is_marked(module: nn.Module) -> bool:
    return MARK in vars(module)


def set_mark(module: nn.Module, is_on: bool = True) -> None:
    if is_on:
        vars(module)[MARK] = True
    else:
        vars(module).pop(MARK, None)


def attends_in_int8(module: nn.Module, *tensors: Tensor | None) -> bool:
    """Bytes have no gradient, so training, transforms and exported graphs stay in floats."""
    if not is_marked(module) or module.training:
        return False
    return not (recorded(*tensors) or needs_plain_torch() or is_exporting())
