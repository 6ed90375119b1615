"""Lets a call that is like an earlier one skip its checks, which outlast a short kernel."""

import inspect
from collections.abc import Callable, Collection
from functools import partial, wraps
from operator import is_
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from .. import backends
from .._support.torch_internals.modes import has_function_mode
from .._support.torch_internals.tensors import layout_check, ordinary
from .._support.torch_internals.tracing import is_profiling
from ..backends import native

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MOST_PLANS = 256
_CONSTANTS = frozenset([type(None), bool, int, float, str])


def _description(arguments: tuple[Any, ...], keywords: tuple[str, ...]) -> tuple[Any, ...] | None:
    """All that checks and packing depend on, or None if the call must take the long way."""
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    facts: list[Any] = [keywords, backends.requested(), autocast]
    for x in arguments:
        kind = type(x)
        if kind is Tensor or kind is torch.nn.Parameter:
            if (x.requires_grad and torch.is_grad_enabled()) or not x.is_cpu or x.is_neg():
                return None
            try:
                if not x.data_ptr():
                    return None
                facts += x.dtype, x.shape, x.stride()
            except RuntimeError:  # Sparse and nested tensors lack one of these.
                return None
        elif kind in _CONSTANTS or (kind is tuple and all(type(entry) is int for entry in x)):
            facts += kind, x  # 1, 1.0 and True are equal, but do not pass the same checks.
        else:
            return None
    return tuple(facts)


class _Repeat(NamedTuple):
    """Recognises one call without describing it, which takes as long as the shortest kernels."""

    plan: native.Plan
    are_alike: Callable[..., bool]  # This also notices autocast.
    tensors: int
    options: dict[str, Any]
    backend: str

    def matches(self, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
        return (
            len(args) == self.tensors
            and self.are_alike(*args)
            and options.keys() == self.options.keys()
            and (not options or all(map(is_, options.values(), map(self.options.get, options))))
            and all(map(Tensor.data_ptr, args))
            and backends.requested() == self.backend
            and self.plan.is_current()
        )


def _is_simple(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    return (
        all(isinstance(x, Tensor) and not x.requires_grad for x in args)
        and not any(isinstance(x, Tensor) for x in options.values())
        and not torch.is_autocast_enabled("cpu")
    )


def planned(
    *, unless: Collection[str] = (), optional: Collection[str] = ()
) -> Callable[[_Function], _Function]:
    """Makes a function's repeated calls go straight to their native kernel, in inference.

    It suits a function that reads no tensor's values, and that neither fills a result before the
    kernel nor changes one after it. `native.record_plan` sees to the other conditions.

    Args:
        unless: The arguments with which that is not so, if they are set.
        optional: Outputs of the kernel that only a backward pass needs, and that it can go without.
    """

    def decorate(function: Any) -> Any:
        parameters = list(inspect.signature(function).parameters)
        # False for a call that can have no plan. True for one that has come only once, and gets
        # none yet: a growing cache makes many that never come again.
        plans: dict[tuple[Any, ...], native.Plan | bool] = {}

        def learn(key: tuple[Any, ...], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
            call = partial(function, *args, **options)
            arguments = dict(zip(parameters, args, strict=False)) | options
            if any(isinstance(x, Tensor) or x for x in map(arguments.get, unless)):
                plans[key] = False
                return call()
            result, plan = native.record_plan(call, arguments, optional)
            plans[key] = plan or False
            return result

        # The plan that ran last, and the last that ran twice in a row.
        previous: list[native.Plan | None] = [None]
        latest: list[_Repeat | None] = [None]

        @wraps(function)
        def run(*args: Any, **options: Any) -> Any:
            if not ordinary() or has_function_mode() or is_profiling():
                return function(*args, **options)
            if (repeat := latest[0]) is not None and repeat.matches(args, options):
                return repeat.plan.run(args)
            arguments = (*args, *options.values())
            key = _description(arguments, tuple(options))
            if key is None:
                return function(*args, **options)
            plan = plans.get(key)
            if isinstance(plan, native.Plan) and plan.is_current():
                is_new = repeat is None or repeat.plan is not plan
                if plan is previous[0] and is_new and _is_simple(args, options):
                    check = layout_check(list(args))
                    latest[0] = _Repeat(plan, check, len(args), options, backends.requested())
                previous[0] = plan
                return plan.run(arguments)
            if plan:
                return learn(key, args, options)
            if plan is None:
                if len(plans) >= _MOST_PLANS:
                    plans.clear()
                plans[key] = True
            return function(*args, **options)

        return run

    return cast("Callable[[_Function], _Function]", decorate)
