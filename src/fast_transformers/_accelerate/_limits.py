"""Which calls our kernels take.

A checkpoint repeats a call and must get the same kernel, with the same dropout. So inside one,
nothing counts that may have ended by the backward pass.
"""

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import backends
from .._support.torch_internals.backward import in_checkpoint
from .._support.torch_internals.modes import function_modes, sets_default_device
from .._support.torch_internals.tracing import is_tracing, needs_plain_torch
from ..backends import native

# Multiplications, below which torch is done before Python has reached our kernel.
SMALLEST_ATTENTION = 1 << 20  # Of queries with keys.
SMALLEST_LAYER = 1 << 21  # In one projection of one of torch's layers.

_DTYPES = torch.float32, torch.bfloat16, torch.float16


def obstacle(x: object, *others: object) -> str | None:
    """Why torch should keep a call on x and the other tensors, if it should."""
    for tensor in x, *(other for other in others if other is not None):
        if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, nn.Parameter):
            return f"an argument is a {type(tensor).__name__}"
        if not tensor.is_cpu:
            return f"the device is {tensor.device.type}"
        if tensor.is_nested or tensor.layout is not torch.strided:
            return "a tensor is nested or sparse"
        if tensor is x and tensor.dtype not in _DTYPES:
            return f"the dtype is {tensor.dtype}"
    if needs_plain_torch() or is_tracing():
        return "torch is tracing or transforming the model"
    if any(map(_looks_on, function_modes())) and not in_checkpoint():
        return "a TorchFunctionMode expects torch's calls"
    if backends.requested() == "triton":
        return "the triton back end is requested"
    return native.unavailable()


def _looks_on(mode: TorchFunctionMode) -> bool:
    return not sets_default_device(mode) and not hasattr(mode, "spares_kernels")


def torch_multiplies_as_fast(module: nn.Module) -> bool:
    """Whether a route around this dense layer could only add its own cost."""
    dtypes = {parameter.dtype for parameter in module.parameters()}
    return not native.unavailable() and all(map(native.torch_is_tuned, dtypes))


def too_small(work: int, smallest: int, dropout: float) -> str | None:
    """With dropout torch leaves its fused kernels, and `use_backend` asks for ours at any size."""
    if work >= smallest or dropout or (backends.requested() and not in_checkpoint()):
        return None
    return "torch is as fast at this size"


def attention_obstacle(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, *others: object
) -> str | None:
    """`obstacle` and `too_small` for tensors in the layout (...,L,E)."""
    if reason := obstacle(query, key, value, *others):
        return reason
    keys = key.shape[-2] if key.dim() > 1 else 0
    return too_small(query.numel() * keys, SMALLEST_ATTENTION, dropout)
