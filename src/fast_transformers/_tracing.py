"""What torch is doing with the running code. A kernel may only see pointers if it does nothing."""

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def exporting_onnx() -> bool:
    # The first test spares everybody else the import of torch.onnx.
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def needs_plain_torch() -> bool:
    """True under ONNX export, torch.func and forward-mode AD, which cannot see into an operator."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or exporting_onnx()
    )


def unobserved(*arguments: object) -> bool:
    """True if no compiler, tracer, tensor subclass or autograd graph follows these CPU tensors."""
    if torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or torch._C._is_tracing():
        return False
    recording = torch.is_grad_enabled()
    for argument in arguments:
        if isinstance(argument, Tensor) and (
            type(argument) not in _PLAIN_TYPES
            or not argument.is_cpu
            or (recording and argument.requires_grad)
        ):
            return False
    return True
