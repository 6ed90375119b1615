"""Every use of torch's private API, each with its reason and a test that fails if torch changes it.

Most ask what torch is doing with the running code: a kernel may see pointers only if it is nothing.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing
from torch._C._dynamo import eval_frame
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling
from torch.nn.modules import module as _module
from torch.utils import _pytree
from torch.utils._python_dispatch import (
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
    is_in_torch_dispatch_mode,
)

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_eager() -> bool:
    """False under torch.compile, torch.export and torch.func, where values cannot be read."""
    return not (is_compiling() or _are_functorch_transforms_active())


def is_exporting() -> bool:
    """In torch 2.9, `torch.compiler.is_exporting` is True under torch.compile too."""
    return torch.compiler._is_exporting_flag


def exporting_onnx() -> bool:
    # The first test spares everybody else the import of torch.onnx.
    return is_exporting() and torch.onnx.is_in_onnx_export()


def needs_plain_torch() -> bool:
    """True under ONNX export, torch.func and forward-mode AD, which cannot see into an operator."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0 or exporting_onnx()


def batched(*gradients: Tensor | None) -> bool:
    """True if a backward pass is mapped over several gradients, as by `is_grads_batched`."""
    return _are_functorch_transforms_active() or any(
        x is not None and is_legacy_batchedtensor(x) for x in gradients
    )


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def profiled(kernel: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Gives a kernel that is no operator an event in torch's profiler."""

    @wraps(kernel)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not is_profiling():
            return kernel(*args, **kwargs)
        with profiler.record_function(f"fast_transformers::{kernel.__name__}"):
            return kernel(*args, **kwargs)

    return run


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


class ChangeWatch:
    """Tells whether a tensor has been changed in place, without keeping its memory alive."""

    def __init__(self, x: Tensor) -> None:
        self._alias = x.detach()  # It shares the counter of changes, and keeps it when emptied.
        with torch._C._DisableTorchDispatch():
            self._alias.data = x.new_empty(0)
        self._version = x._version

    def changed(self) -> bool:
        return self._alias._version != self._version


def version(x: Tensor) -> int | None:
    """How often x has been changed in place; None for an inference tensor, which keeps no count."""
    return None if x.is_inference() else int(x._version)


def recomputing_node() -> int | None:
    """The number of the autograd node for which a forward is being repeated, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def next_node() -> int:
    """Autograd numbers its nodes in the order in which it makes them."""
    return torch._C._autograd._get_sequence_nr()


def in_checkpoint() -> bool:
    """A checkpoint either hooks the saved tensors, or is the forward of an autograd Function."""
    if recomputing_node() is not None:
        return True
    if torch.is_inference_mode_enabled():
        return False
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None or not torch._C._is_fwd_grad_enabled()


def is_transformed() -> bool:
    """Whether torch.func is at work, which can neither branch on a sample nor checkpoint."""
    return _are_functorch_transforms_active()


def has_function_mode() -> bool:
    """Whether a TorchFunctionMode would see a call to torch, and so miss one to a kernel.

    That of `accelerate` would not miss it, and says so with `spares_kernels`.
    """
    return torch._C._is_torch_function_mode_enabled() and not all(
        hasattr(mode, "spares_kernels") for mode in function_modes()
    )


def function_modes() -> list[Any]:
    """The running TorchFunctionModes, the innermost last. Only that one can be suspended."""
    if not torch._C._is_torch_function_mode_enabled():
        return []
    modes: list[Any] = torch.overrides._get_current_function_mode_stack()
    return modes


def sets_default_device(mode: object) -> bool:
    """Whether a TorchFunctionMode is just that of `torch.device` or `set_default_device`."""
    return type(mode).__module__ == "torch.utils._device"


def is_tracing() -> bool:
    """Whether torch.jit.trace is recording."""
    return bool(_is_tracing())


def inside_compiled_call() -> bool:
    """True while torch.compile traces, and in the Python that runs between its graphs."""
    return is_compiling() or eval_frame.get_eval_frame_callback() is not None


def never_starts_a_graph(function: _Function) -> _Function:
    """torch.compile may trace through it, but compiles only its callees after a graph break.

    For code that many unrelated calls share. `torch.compiler.disable` would break the graph.
    """
    actions = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def is_compiled_module(module: torch.nn.Module) -> bool:
    """Whether `torch.compile` returned this module, or `Module.compile` was called on it."""
    return "_orig_mod" in module._modules or getattr(module, COMPILED_CALL) is not None


def dispatch_modes() -> list[Any]:
    """The running TorchDispatchModes: a FlopCounterMode has no other way to learn of a formula."""
    return _get_current_dispatch_mode_stack()


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Hides operators from selective checkpointing, which expects to see each one again."""
    return _disable_current_modes()


def as_plain_tensors() -> AbstractContextManager[Any]:
    """Lets a tensor subclass's `__torch_function__` call torch without being called again."""
    return torch._C.DisableTorchFunctionSubclass()


def assert_in_graph(holds: Tensor, message: str) -> None:
    """A check that neither breaks a compiled graph nor waits for a device."""
    torch._assert_async(holds, message)


def materialised(gradient: Tensor | None) -> Tensor | None:
    """Autograd may hand over a gradient whose zeros or whose sign are only a flag."""
    return None if gradient is None or gradient._is_zerotensor() else gradient.resolve_neg()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x Wᵀ + bias by oneDNN. `linear` takes MKL, which leaves AVX-512 unused on AMD processors."""
    bias = None if bias is None else bias.contiguous()
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight.contiguous(), bias, "none", [], "")
    return y


def constant_when_compiling(
    function: Callable[_Arguments, _Result],
) -> Callable[_Arguments, _Result]:
    """What torch.compiler.assume_constant_result does, which takes a second to import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


#: The attributes in which a module keeps its hooks. torch has no public way to ask for them.
HOOK_TABLES = [name for name in vars(torch.nn.Module()) if "hook" in name]
#: Those of them that a call without gradients looks at.
CALL_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks"
#: What `Module.compile` leaves on a module. It is bound to that module, so a twin must not copy it.
COMPILED_CALL = "_compiled_call_impl"
#: The method with which DataParallel copies a module, along with any forward bound to it.
REPLICATE = "_replicate_for_data_parallel"
#: The methods that calling a module runs.
MODULE_CALL = "__call__", "_call_impl", "__getattr__", "forward"


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of the module would run a hook of its own."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """Whether a call of any module would run a hook."""
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def step_recorder() -> Any:
    """The innermost TorchFunctionMode if it is ours, which records a step. Otherwise None."""
    if is_compiling() or not has_function_mode():
        return None
    mode = torch.overrides._get_current_function_mode()
    return mode if getattr(mode, "records_kernels", False) is True else None


def without_function_modes() -> AbstractContextManager[Any]:
    """Lets a mode use torch from outside its own handler, and not see that."""
    return torch._C.DisableTorchFunction()


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the current backward pass ends. No public hook fires then."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def map_instances(kind: type, function: Callable[[Any], Any], arguments: Any) -> Any:
    """Nested arguments with `function` applied to each `kind`, unpacked as torch itself does."""
    return _pytree.tree_map_only(kind, function, arguments)


def dict_versions(dicts: Iterable[Any]) -> list[int]:
    """Numbers that change whenever their dicts do. Python keeps them, but only C can read them."""
    return list(map(torch._C._dynamo.guards.dict_version, dicts))


def layout_check(tensors: list[Tensor]) -> Callable[..., bool]:
    """Tells whether tensors have the types, dtypes, sizes and strides that these have now.

    It is torch.compile's own check, and several times as fast as asking each from Python.
    """
    guards: Any = torch._C._dynamo.guards
    check: Callable[..., bool] = guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check
