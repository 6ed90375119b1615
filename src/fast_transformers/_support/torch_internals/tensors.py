"""What a tensor is beside its values. A kernel may see its pointer only if it is nothing else."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..private_names import FAULTS, private
from .modes import without_dispatch
from .tracing import forward_ad, jit_traces, transforms_active

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _counts_changes(counter: Any) -> bool:
    with torch.inference_mode(False):
        x = torch.zeros(1, device="cpu")
        return bool(counter.__get__(x) < counter.__get__(x.add_(1)))


def _counts_tensors(count: Any) -> bool:
    storage = torch.UntypedStorage(4, device="cpu")
    alone, x = count(storage._cdata), torch.empty(0, device="cpu").set_(storage)
    return bool(count(x.untyped_storage()._cdata) > alone)


def _repeated_zero(kind: type[Tensor], shape: Any, **options: Any) -> Tensor:
    return torch.zeros((), **options).expand(shape).as_subclass(kind)


_faults = FAULTS["torch"]
_in_dispatch_mode = private("torch.utils._python_dispatch:is_in_torch_dispatch_mode", lambda: True)
_counter = private("torch:Tensor._version", None, _counts_changes)
_use_count = private("torch._C:_storage_Use_Count", None, _counts_tensors)
_wrapper = private("torch:Tensor._make_wrapper_subclass", _repeated_zero)
#: Whether a tensor's zeros are only a flag, without memory.
is_zero_flag: Callable[[Tensor], bool] = private("torch:Tensor._is_zerotensor", lambda _: False)


def ordinary(*tensors: Tensor | None) -> bool:
    """True for CPU tensors that are just their memory, and that no compiler or tracer follows."""
    if (
        is_compiling()
        or _faults
        or transforms_active()
        or forward_ad._current_level >= 0
        or _in_dispatch_mode()
        or jit_traces()
    ):
        return False
    for x in tensors:
        if x is not None and (
            type(x) not in _PLAIN_TYPES or not x.is_cpu or x.is_neg() or is_zero_flag(x)
        ):
            return False
    return True


def is_strided(x: Any) -> bool:
    """True for a dense CPU tensor of no subclass, or for a compiler's stand-in for one."""
    return type(x) in _PLAIN_TYPES and x.is_cpu and x.layout is torch.strided and not x.is_nested


def without_memory(
    kind: type[Tensor], shape: Any, dtype: torch.dtype, device: Any = "cpu"
) -> Tensor:
    """A tensor of a subclass with `__torch_dispatch__`, which has a shape and nothing else."""
    return _wrapper(kind, shape, dtype=dtype, device=device)  # type: ignore[no-any-return]


def stored_in(x: Any) -> list[Tensor]:
    """The tensors in which a subclass keeps its values, as it tells compilers. Otherwise x."""
    flatten = getattr(x, "__tensor_flatten__", None)
    return [x] if flatten is None else [getattr(x, name) for name in flatten()[0]]


def recorded(*tensors: Tensor | None) -> bool:
    """Whether autograd follows what is done with these tensors."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def unobserved(*tensors: Tensor | None) -> bool:
    return ordinary(*tensors) and not recorded(*tensors)


class ChangeWatch:
    """Tells whether a tensor has been changed in place, without keeping its memory alive."""

    def __init__(self, x: Tensor) -> None:
        self._alias = x.detach()  # It shares the counter of changes, and keeps it when emptied.
        with without_dispatch():
            self._alias.data = x.new_empty(0)
        self._version = version(x)

    def changed(self) -> bool:
        return self._version is None or self._alias._version != self._version


def version(x: Tensor) -> int | None:
    """How often x has been changed in place; None for an inference tensor, which keeps no count."""
    return None if _counter is None or x.is_inference() else int(x._version)


def base_of(x: Tensor) -> Tensor:
    """The tensor that x is a view of, or else x."""
    base = getattr(x, "_base", None)
    return x if base is None else base


def share_memory(a: Tensor, b: Tensor) -> bool:
    return is_strided(a) and is_strided(b) and a.untyped_storage() is b.untyped_storage()


def holders(storage: torch.UntypedStorage) -> tuple[int, int]:
    """Counts that grow with each tensor on a storage, and with each reference to it in Python."""
    return _use_count(storage._cdata), sys.getrefcount(storage)


def layout_check(tensors: list[Tensor]) -> Callable[..., bool]:
    """Tells whether tensors have the types, dtypes, sizes and strides that these have now.

    It is torch.compile's own check, and several times as fast as asking each from Python.
    """
    return (lambda *_: False) if _guards is None else _check_by(_guards, *tensors)


def _check_by(guards: Any, *tensors: Tensor) -> Callable[..., bool]:
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def _sees_strides(guards: Any) -> bool:
    check = _check_by(guards, x := torch.empty(2, 2, device="cpu"))
    return check(x.clone()) and not check(x.T)


_guards = private("torch._C._dynamo.guards:TensorGuards", None, _sees_strides)
