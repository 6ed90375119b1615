"""When a module's call can be left out without anybody noticing."""

from typing import TypeGuard, TypeVar

from torch import Tensor, nn
from torch.nn.modules import module as global_hooks

_Kind = TypeVar("_Kind", bound=nn.Module)


def _is_hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_stock(module: object, kind: type[_Kind]) -> TypeGuard[_Kind]:
    """Whether calling `module` runs the `forward` of `kind`, and nothing else."""
    return type(module) is kind and not (
        _is_hooked(module)
        or global_hooks._global_forward_hooks
        or global_hooks._global_forward_pre_hooks
        or global_hooks._global_backward_hooks
        or global_hooks._global_backward_pre_hooks
    )


def is_plain_dropout(module: nn.Module) -> bool:
    """Whether `module` is stock dropout (or none) without hooks, so that a kernel may do its work.

    Global hooks do not count: a profiler must not make attention form its L×S weights.
    """
    return type(module) in (nn.Dropout, nn.Identity) and not _is_hooked(module)


def dropout_rate(module: nn.Module) -> float:
    """The probability with which `module` drops an entry right now."""
    return getattr(module, "p", 0.0) if module.training else 0.0


def drop(dropout: nn.Module, x: Tensor) -> Tensor:
    """dropout(x), without the cost of a module call when that would do nothing."""
    if is_stock(dropout, nn.Dropout) and not (dropout.training and dropout.p):
        return x
    dropped: Tensor = dropout(x)
    return dropped
