"""Whether a compiler, a transform or a profiler follows the running code, and what to tell it."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.compiler import is_compiling

from ..private_names import home_of, private

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])

#: Without it, every call takes plain torch, which any transform can follow.
transforms_active: Callable[[], bool] = private(
    "torch._C:_are_functorch_transforms_active", lambda: True, lambda ask: ask() is False
)
jit_traces: Callable[[], bool] = private("torch._C:_is_tracing", lambda: False)
forward_ad = home_of("torch.autograd.forward_ad:_current_level", 0)
_compiler = home_of("torch.compiler:_is_exporting_flag", False)
_profiler = home_of("torch.autograd.profiler:_is_profiler_enabled", False)
_assert_async = private("torch:_assert_async", torch._assert)
_frame_callback = private("torch._C._dynamo.eval_frame:get_eval_frame_callback", lambda: None)


def _skip_frames(frames: Any, function: Callable[..., Any] = lambda: None) -> bool:
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return True


_frames = private("torch._C._dynamo:eval_frame", None, _skip_frames)


def is_eager() -> bool:
    """False under torch.compile, torch.export and torch.func, where values cannot be read."""
    return not (is_compiling() or transforms_active())


def is_exporting() -> bool:
    """In torch 2.9, `torch.compiler.is_exporting` is True under torch.compile too."""
    return _compiler._is_exporting_flag  # type: ignore[no-any-return]


def exporting_onnx() -> bool:
    # The first test spares everybody else the import of torch.onnx.
    return is_exporting() and torch.onnx.is_in_onnx_export()


def needs_plain_torch() -> bool:
    """True under ONNX export, torch.func and forward-mode AD, which cannot see into an operator."""
    return transforms_active() or forward_ad._current_level >= 0 or exporting_onnx()


def is_transformed() -> bool:
    """Whether torch.func is at work, which can neither branch on a sample nor checkpoint."""
    return transforms_active()


def is_tracing() -> bool:
    """Whether torch.jit.trace is recording."""
    return bool(jit_traces())


def inside_compiled_call() -> bool:
    """True while torch.compile traces, and in the Python that runs between its graphs."""
    return is_compiling() or _frame_callback() is not None


def never_starts_a_graph(function: _Function) -> _Function:
    """torch.compile may trace through it, but compiles only its callees after a graph break.

    For code that many unrelated calls share. `torch.compiler.disable` would break the graph.
    """
    if _frames is not None:
        _skip_frames(_frames, function)
    return function


def constant_when_compiling(
    function: Callable[_Arguments, _Result],
) -> Callable[_Arguments, _Result]:
    """What torch.compiler.assume_constant_result does, which takes a second to import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def assert_in_graph(holds: Tensor, message: str) -> None:
    """A check that neither breaks a compiled graph nor waits for a device."""
    _assert_async(holds, message)


def is_profiling() -> bool:
    return _profiler._is_profiler_enabled  # type: ignore[no-any-return]


def profiled(kernel: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Gives a kernel that is no operator an event in torch's profiler."""

    @wraps(kernel)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not is_profiling():
            return kernel(*args, **kwargs)
        with profiler.record_function(f"fast_transformers::{kernel.__name__}"):
            return kernel(*args, **kwargs)

    return run
