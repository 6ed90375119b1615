"""The modes and tensor subclasses that intercept calls to torch."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ..private_names import FAULTS, private


def _sees_a_mode(ask: Callable[[], Any]) -> bool:
    before = ask()
    with TorchFunctionMode():
        return bool(ask() != before)


def _map_plainly(kind: type, function: Callable[[Any], Any], x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(_map_plainly(kind, function, y) for y in x)
    if type(x) is dict:
        return {name: _map_plainly(kind, function, y) for name, y in x.items()}
    return function(x) if isinstance(x, kind) else x


_faults = FAULTS["torch"]
_pop_mode = private("torch.overrides:_pop_mode", None)
_push_mode = private("torch.overrides:_push_mode", None)
_mode_count = private("torch._C:_len_torch_function_stack", lambda: 0, _sees_a_mode)
_mode_stack = private("torch.overrides:_get_current_function_mode_stack", list, _sees_a_mode)
_top_mode = private("torch.overrides:_get_current_function_mode", lambda: None, _sees_a_mode)
_any_mode = private("torch._C:_is_torch_function_mode_enabled", lambda: False)
_no_functions = private("torch._C:DisableTorchFunction", nullcontext)
_no_subclasses = private("torch._C:DisableTorchFunctionSubclass", nullcontext)
_dispatch_stack = private("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)
_no_dispatch_modes = private("torch.utils._python_dispatch:_disable_current_modes", nullcontext)
_map_only = private("torch.utils._pytree:tree_map_only", _map_plainly)
#: Within it, neither a TorchDispatchMode nor a subclass's `__torch_dispatch__` is called.
without_dispatch = private("torch._C:_DisableTorchDispatch", nullcontext)


class UnderlyingMode(TorchFunctionMode):
    """A mode of ours. It goes beneath those of others, which so see the calls that torch would get.

    It takes the place of any other of its kind meanwhile, and with `rests` it leaves that empty.
    """

    rests = False

    def __enter__(self) -> Any:
        if _faults:
            return self
        stack = [_pop_mode() for _ in range(_mode_count())][::-1]
        _replaced.stacks.append(stack)
        others = [x for x in stack if not isinstance(x, UnderlyingMode)]
        place = sum(map(_sets_default_device, others[:1]))  # torch insists that it comes first.
        for mode in others if self.rests else [*others[:place], self, *others[place:]]:
            _push_mode(mode)
        return self

    def __exit__(self, *_: object) -> None:
        if _faults:
            return
        for _i in range(_mode_count()):
            _pop_mode()
        for mode in _replaced.stacks.pop():
            _push_mode(mode)


class _Replaced(threading.local):
    def __init__(self) -> None:
        self.stacks: list[list[Any]] = []


_replaced = _Replaced()


def function_modes() -> list[Any]:
    """The running TorchFunctionModes, the innermost last."""
    if is_compiling() or not _any_mode():
        return []
    modes: list[Any] = _mode_stack()
    return modes


def is_watched() -> bool:
    """Whether somebody's TorchFunctionMode expects torch's calls, and would miss a kernel's."""
    if _faults:
        return True
    if is_compiling() or not _any_mode():
        return False
    return not all(
        isinstance(mode, UnderlyingMode) or _sets_default_device(mode) or mode is step_recorder()
        for mode in function_modes()
    )


def _sets_default_device(mode: object) -> bool:
    """Whether a TorchFunctionMode is just that of `torch.device` or `set_default_device`."""
    return type(mode).__module__ == "torch.utils._device"


def step_recorder() -> Any:
    """The innermost TorchFunctionMode if it is ours, which records a step. Otherwise None."""
    if is_compiling() or not _any_mode():
        return None
    mode = _top_mode()
    return mode if getattr(mode, "records_kernels", False) is True else None


def pass_recorder() -> Any:
    """`step_recorder` if its tensors are stand-ins, with symbols for sizes and without values."""
    recorder = step_recorder()
    return recorder if recorder and recorder.is_symbolic else None


def without_function_modes() -> AbstractContextManager[Any]:
    """Lets a mode use torch from outside its own handler, and not see that."""
    return _no_functions()  # type: ignore[no-any-return]


@contextmanager
def without_any_mode() -> Iterator[None]:
    """For calls that are none of the model's, and that no mode should see or count."""
    with _no_functions(), without_dispatch():
        yield


def dispatch_modes() -> list[Any]:
    """The running TorchDispatchModes: a FlopCounterMode has no other way to learn of a formula."""
    return _dispatch_stack()  # type: ignore[no-any-return]


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Hides operators from selective checkpointing, which expects to see each one again."""
    return _no_dispatch_modes()  # type: ignore[no-any-return]


def as_plain_tensors() -> AbstractContextManager[Any]:
    """Lets a tensor subclass's `__torch_function__` call torch without being called again."""
    return _no_subclasses()  # type: ignore[no-any-return]


def map_instances(kind: type, function: Callable[[Any], Any], arguments: Any) -> Any:
    """Nested arguments with `function` applied to each `kind`, unpacked as torch itself does."""
    return _map_only(kind, function, arguments)
