"""What torch is doing with the running code. A kernel may only see pointers if it does nothing."""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_eager() -> bool:
    """False under torch.compile, torch.export and torch.func, where values cannot be read."""
    return not (is_compiling() or _are_functorch_transforms_active())


def exporting_onnx() -> bool:
    # The first test spares everybody else the import of torch.onnx.
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def needs_plain_torch() -> bool:
    """True under ONNX export, torch.func and forward-mode AD, which cannot see into an operator."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0 or exporting_onnx()


def ordinary(*tensors: Tensor | None) -> bool:
    """True for CPU tensors that are just their memory, and that no compiler or tracer follows."""
    if (
        is_compiling()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or is_in_torch_dispatch_mode()
        or _is_tracing()
    ):
        return False
    for x in tensors:
        if x is not None and (
            type(x) not in _PLAIN_TYPES or not x.is_cpu or x.is_neg() or x._is_zerotensor()
        ):
            return False
    return True


def recorded(*tensors: Tensor | None) -> bool:
    """Whether autograd follows what is done with these tensors."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def unobserved(*tensors: Tensor | None) -> bool:
    return ordinary(*tensors) and not recorded(*tensors)
