"""A tensor whose padded positions are computed only if somebody turns out to need them."""

import threading
from collections.abc import Callable
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..._support.torch_internals.backward import in_checkpoint
from ..._support.torch_internals.modes import as_plain_tensors
from ..._support.torch_internals.tensors import is_strided, without_memory
from ...functional import softmax_attention
from ._probe import PaddingMatters, Pair, twice
from ._rows import Rows, Tokens
from ._rowwise import ELEMENTWISE, VIEWS, on_real_rows
from ._tape import Slot, Tape, leaves, mapped

_METADATA = frozenset(
    """get size dim ndimension numel len is_floating_point element_size hash stride
    is_contiguous""".split()
)
_LENDS_ITS_KIND = frozenset(
    "new_zeros new_ones new_full new_empty new_tensor zeros_like ones_like".split()
)
_SIDE_EFFECTS = frozenset(
    "setitem set register_hook retain_grad backward data_ptr untyped_storage".split()
)


class Scope:
    """One call of a model."""

    def __init__(self) -> None:
        self.tokens: Tokens | None = None  # Of the innermost module that was given a mask.
        self.known: list[Tokens] = []
        self.tape, self.alive = Tape(), WeakValueDictionary[Slot, "Lazy"]()
        self.skipped = False
        self.why_not: str | None = None
        self.has_copied_a_view = False

    def give_up(self, reason: str) -> None:
        self.why_not, alive = reason, dict(self.alive)
        for slot, whole in self.tape.play(alive).items():
            alive[slot].form = whole

    def close(self) -> None:
        """From here on padding is zeros. That must not show at any other position."""
        for lazy in list(self.alive.values()):
            pair = lazy.form.settled() if isinstance(lazy.form, Pair) else None
            if isinstance(pair, Pair) and pair.padded_axes(pair.differences(), False) is None:
                self.give_up("its padding reaches a result")
        for lazy in list(self.alive.values()):
            lazy.scope = None


class _Current(threading.local):
    scope: Scope | None = None


current = _Current()


class Lazy(Tensor):
    form: Rows | Pair | Tensor
    scope: Scope | None  # None once its call has ended.
    origin: Scope
    slot: Slot

    def whole(self) -> Tensor:
        form = self.form
        self.form = whole = (
            form.filled()
            if isinstance(form, Rows)
            else form.zeros
            if isinstance(form, Pair)
            else form
        )
        return whole

    def by_rows(self, function: Callable[[Tensor], Tensor]) -> Any:
        return _call("rowwise", function, (self,), {})

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(getattr(func, "__name__", ""), func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only from code that is no Python."""
        return _in_full("it runs compiled code", func, args, kwargs or {})


def _in_full(reason: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    for x in leaves(Lazy, (args, kwargs)):
        if x.scope is not None and not x.scope.why_not:
            x.scope.give_up(reason)
        elif x.scope is None and current.scope is not None and not x.origin.why_not:
            # Some models forget the mask in a step, and so read the padding in their cache.
            for scope in current.scope, x.origin:
                if not scope.why_not:
                    scope.give_up("a later call reads its padded positions")
    args, kwargs = mapped(Lazy, Lazy.whole, (args, kwargs))
    return function(*args, **kwargs)


def _call(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    in_place = (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace", False)
    name = name.strip("_")
    in_place |= name in ("iadd", "isub", "imul", "itruediv")
    if name == "get" and function.__self__.__name__ in ("T", "mT", "data", "grad"):
        name = "getitem" if function.__self__.__name__.endswith("T") else "set"
    if name in _METADATA:
        with as_plain_tensors():
            return function(*args, **kwargs)
    lazies = leaves(Lazy, (args, kwargs))
    scope = lazies[0].scope if lazies else None
    if scope is None or scope.why_not or any(x.scope is not scope for x in lazies):
        return _in_full("it mixes the tensors of two calls", function, args, kwargs)
    if name in _LENDS_ITS_KIND or (name in ("to", "type_as") and not isinstance(args[0], Lazy)):
        args = mapped(
            Lazy, lambda x: torch.empty((), dtype=x.dtype, device="cpu").expand(x.shape), args
        )
        return function(*args, **kwargs)
    if in_checkpoint():
        return _in_full(
            "a checkpoint or an autograd Function runs a part of it", function, args, kwargs
        )
    may_write = name in ELEMENTWISE and isinstance(args[0], Lazy) and not scope.has_copied_a_view
    if name in _SIDE_EFFECTS or "out" in kwargs or (in_place and not may_write):
        return _in_full(f"it calls {name} on padded positions", function, args, kwargs)
    try:
        given, named = mapped(Lazy, lambda x: x.form, (args, kwargs))
        result = _without_padding(scope, name, function, given, named, in_place)
    except PaddingMatters:
        return _in_full("its padding reaches real tokens", function, args, kwargs)
    number = scope.tape.add(function, mapped(Lazy, lambda x: x.slot, (args, kwargs)))
    if in_place:
        return args[0]
    places = count()

    def wrapped(form: Rows | Pair | Tensor) -> Tensor:
        slot = Slot(number, next(places))
        return form if isinstance(form, Tensor) else _lazy(scope, slot, form)

    return mapped((Rows, Pair, Tensor), wrapped, result)


def _without_padding(
    scope: Scope, name: str, function: Any, args: Any, kwargs: dict[str, Any], in_place: bool
) -> Any:
    forms = leaves((Rows, Pair), (args, kwargs))
    pairs = [x for x in forms if isinstance(x, Pair)]
    if not pairs and (result := on_real_rows(name, function, args, kwargs)) is not None:
        return result
    if in_place and not isinstance(args[0], Pair):
        raise PaddingMatters
    if pairs and name in ("linear", "rowwise"):  # Too dear to run twice.
        args, kwargs = mapped(Pair, lambda x: x.settled(everywhere=False), (args, kwargs))
        if leaves(Pair, (args, kwargs)):
            raise PaddingMatters
        if (result := on_real_rows(name, function, args, kwargs)) is not None:
            return result
    result = twice(function, args, kwargs, forms[0].tokens)
    if name in VIEWS:  # It stays lazy, so that a write through it is noticed.
        scope.has_copied_a_view |= not pairs
        return result
    is_unlikely_to_settle = in_place or (
        name in ELEMENTWISE and name != "mul" and len(pairs) == len(forms)
    )
    return result if is_unlikely_to_settle else mapped(Pair, Pair.settled, result)


class _Linked(torch.autograd.Function):
    """Others' autograd Functions see only the lazy tensor, and pass their gradient through this."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, form: Rows | Pair) -> Tensor:
        ctx.rows = form[:2] if isinstance(form, Rows) else None
        return without_memory(Lazy, form.shape, data.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if ctx.rows is None:
            return gradient, None
        tokens, axes = ctx.rows
        if tokens.take(gradient, axes, tokens.padding).any():
            raise RuntimeError("A padded position has a gradient. Train this without skip_padding.")
        return tokens.take(gradient, axes), None


def _lazy(scope: Scope, slot: Slot, form: Rows | Pair) -> Lazy:
    data = form.data if isinstance(form, Rows) else form.zeros
    if data.requires_grad and torch.is_grad_enabled():
        lazy = _Linked.apply(data, form)  # type: ignore[no-untyped-call]
    else:
        lazy = without_memory(Lazy, form.shape, data.dtype)
    lazy.form, lazy.scope, lazy.origin, lazy.slot = form, scope, scope, slot
    scope.alive[slot] = lazy
    return lazy  # type: ignore[no-any-return]


def start(x: Any, batch_first: bool = True) -> Any:
    """x, which becomes lazy if it has a row for each position of the present mask."""
    scope = current.scope
    if scope is None or (tokens := scope.tokens) is None or scope.why_not or not is_strided(x):
        return x
    axes = (0, 1) if batch_first else (1, 0)
    if x.dim() != 3 or (x.shape[axes[0]], x.shape[axes[1]]) != tokens.real.shape:
        return x
    if in_checkpoint() or not x.is_floating_point():
        return x
    axes, scope.skipped = axes[1:] if len(tokens.real) == 1 else axes, True  # type: ignore[assignment]
    slot = Slot(scope.tape.add(lambda x: x, ((x,), {})), 0)
    return _lazy(scope, slot, Rows(tokens, axes, tokens.take(x, axes)))


def rowwise(function: Callable[..., Tensor], *tensors: Any) -> Any:
    """function(*tensors), which are (..., width), and of which it treats each row alone."""
    if current.scope is not None:
        tensors = tuple(map(start, tensors))
    if all(type(x) is Lazy for x in tensors):
        return _call("rowwise", function, tensors, {})
    return function(*tensors)


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`functional.softmax_attention`, whose tensors may be lazy."""
    if Lazy in (type(q), type(k), type(v)):
        return _call("attend", softmax_attention, (q, k, v), options)
    return softmax_attention(q, k, v, **options)
