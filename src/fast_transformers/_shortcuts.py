"""Tests for when a shortcut can be taken without anybody noticing."""

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks


def is_eager() -> bool:
    """False under torch.compile, torch.export and torch.func, where values cannot be read."""
    return not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


def is_plain_dropout(module: nn.Module) -> bool:
    """Whether `module` is stock dropout (or none) without hooks, so that it need not be called."""
    return type(module) in (nn.Dropout, nn.Identity) and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def dropout_rate(module: nn.Module) -> float:
    """The probability with which `module` drops an entry right now."""
    return getattr(module, "p", 0.0) if module.training else 0.0


def drop(dropout: nn.Module, x: Tensor) -> Tensor:
    """dropout(x), without the cost of a module call when that would do nothing."""
    if is_plain_dropout(dropout) and not (
        dropout_rate(dropout) or global_hooks._global_forward_hooks
    ):
        return x
    dropped: Tensor = dropout(x)
    return dropped
