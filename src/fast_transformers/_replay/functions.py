"""Lets a short call that is like an earlier one skip its checks, which outlast its kernel."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from .._support.torch_internals.modes import pass_recorder
from .._support.torch_internals.tracing import is_profiling
from ._replayer import Replayer, may_replay

_Function = TypeVar("_Function", bound=Callable[..., Any])
_CONSTANTS = frozenset([type(None), bool, int, float, str])
_TENSORS = frozenset([Tensor, nn.Parameter])
_LARGEST = 1 << 17  # Entries of the first argument. Beyond, the checks are a small part.


def replayable(function: _Function) -> _Function:
    """For a function of `functional`, whose arguments say all that it does."""
    replayer = Replayer(wait=2)  # A growing cache makes many calls that never come again.

    def call(args: Any, options: dict[str, Any], tensors: list[Tensor]) -> Any:
        rest = iter(tensors)
        given = [next(rest) if type(x) in _TENSORS else x for x in (*args, *options.values())]
        return function(*given[: len(args)], **dict(zip(options, given[len(args) :], strict=True)))

    @wraps(function)
    def run(*args: Any, **options: Any) -> Any:
        # The values of a decay must be checked.
        if not may_replay() or is_profiling() or options.get("log_decay") is not None:
            return function(*args, **options)
        inputs, key = list[Tensor](), list[Any](options)
        for x in *args, *options.values():
            kind = type(x)
            if kind in _TENSORS and x.is_cpu and not x.is_nested:
                # Each needs an identity of its own, even if one tensor stands for several.
                inputs.append(x.detach() if id(x) in map(id, inputs) else x)
                key.append(x.shape)
            elif kind in _CONSTANTS or (kind is tuple and all(type(entry) is int for entry in x)):
                key += kind, x  # 1, 1.0 and True are equal, but do not pass the same checks.
            else:
                return function(*args, **options)
        is_short = inputs and inputs[0].numel() <= _LARGEST
        result = (
            replayer.run(tuple(key), partial(call, args, options), inputs) if is_short else None
        )
        return function(*args, **options) if result is None else result

    return cast("_Function", run)


def beforehand(function: Callable[..., Tensor], *args: Any, shape: Sequence[int]) -> Tensor:
    """function(*args), int64 of this shape, which a replayed pass computes before its kernels.

    Its tensors must be inputs of the pass, or results of `beforehand`.
    """
    if recorder := pass_recorder():
        return recorder.beforehand(function, *args, shape=shape)  # type: ignore[no-any-return]
    return function(*args)
