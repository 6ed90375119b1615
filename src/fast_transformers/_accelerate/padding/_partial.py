"""Calls that mix tokens, as a pooling or attention written by hand does.

They run on whole tensors, with zeros for padding, and a rule marks each entry that padding reaches.
All of them keep finite numbers finite, so a zero weight or gradient removes what is wrong. Each
rule gives None for a call that is not of its kind.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from ._attention import lowest
from ._forms import KNOWN, UNKNOWN, ZERO, Partial, Rows, data_of, leaves, mapped, unexpanded
from ._operations import (
    CASTS,
    JOINS,
    LOSSES,
    REDUCTIONS,
    RESHAPES,
    SELECTIONS,
    VIEWS,
    argument,
    dims_of,
)

_Run = Callable[[], Any]
_Keywords = dict[str, Any]


def on_whole_tensors(name: str, function: Any, args: Any, kwargs: _Keywords) -> Any:
    moves = name in VIEWS or name in SELECTIONS
    if not (moves or name in _RULES) or leaves((Rows, Partial), kwargs):
        return None
    args = mapped(Rows, Rows.as_partial, args)
    if name == "view" and not leaves(torch.dtype, (args, kwargs)):
        function = Tensor.reshape  # Our strides are not those of the true tensor.
    if moves:
        return _move(name, function, args, kwargs)
    return _RULES[name](
        name, partial(function, *mapped(Partial, data_of, args), **kwargs), args, kwargs
    )


def _marks(x: Any, with_zeros: bool = False) -> Tensor:
    """Those of any operand. A zero that wants a gradient is no ZERO: that depends on padding."""
    if isinstance(x, Partial):
        return x.marks if with_zeros else x.marks.clamp(min=KNOWN)
    if not with_zeros or getattr(x, "requires_grad", False):
        return torch.zeros((), dtype=torch.int8, device="cpu")
    return (unexpanded(torch.as_tensor(x, device="cpu")) == 0).to(torch.int8) * ZERO


def _result(like: Partial, data: Any, marks: Tensor, numbers: Tensor | None) -> Partial | None:
    if not (isinstance(data, Tensor) and data.is_cpu):
        return None
    marks = marks[(None,) * (data.dim() - marks.dim())]
    if numbers is not None:
        numbers = numbers[(None,) * (data.dim() - numbers.dim())]
    return Partial(like.tokens, data, marks, numbers)


def _settled(x: Partial | None) -> Partial | Tensor | None:
    return x.data if x is not None and x.is_known() else x


def _entrywise(name: str, run: _Run, args: Any, kwargs: _Keywords) -> Partial | None:
    partials = leaves(Partial, args)
    x = next((x for x in partials if x.numbers is not None), partials[0])
    marks = _entrywise_marks(name, args, kwargs)
    return None if marks is None else _result(x, run(), marks, x.numbers)


def _entrywise_marks(name: str, args: Any, kwargs: _Keywords) -> Tensor | None:
    if name in ("where", "masked_fill"):
        if len(args) != 3:
            return None
        condition, *choices = args if name == "where" else (args[1], args[2], args[0])
        if isinstance(condition, Partial):
            return None
        a, b = (_marks(x, with_zeros=True) for x in choices)
        return torch.where(unexpanded(condition), a, b)
    if len(args) == 1 or name in CASTS:
        return _marks(args[0], with_zeros=name in CASTS or name == "clone")
    if len(args) != 2 and name != "clamp":
        return None
    a, b = args[:2]
    if leaves(Partial, args[2:]) or (name == "div" and isinstance(b, Partial)):
        return None
    if name == "mul":
        a, b = _marks(a, with_zeros=True), _marks(b, with_zeros=True)
        return torch.maximum(a, b).masked_fill_(torch.minimum(a, b) == ZERO, ZERO)
    marks = torch.maximum(_marks(a), _marks(b))
    x, other = (a, b) if isinstance(a, Partial) else (b, a)
    if name == "add" and not kwargs and isinstance(other, Tensor) and other.is_floating_point():
        # The lowest number swallows any other that is added to it.
        alike = _single_axes(marks, other.dim())
        return marks * ~x.tokens.once(_is_lowest, other, alike)
    return marks


def _single_axes(marks: Tensor, rank: int) -> tuple[int, ...]:
    """The last `rank` axes, counted from the end, along which all marks are the same."""
    return tuple(-i for i in range(1, rank + 1) if i > marks.dim() or marks.shape[-i] == 1)


def _largest(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    axes = tuple(axis for axis in axes if x.shape[axis] > 1)
    return x.detach().amax(axes, keepdim=True) if axes else x.detach()


def _is_lowest(mask: Tensor, axes: tuple[int, ...]) -> Tensor:
    return _largest(unexpanded(mask), axes) <= lowest(mask.dtype)


def _softmax(name: str, run: _Run, args: Any, kwargs: _Keywords) -> Partial | None:
    """A weight that is exactly zero passes no gradient on, whatever made it so."""
    x = args[0]
    if (dims := dims_of(name, args, kwargs, x.data.dim())) is None:
        return None
    y, reached = run(), _marks(x).amax(dims, keepdim=True)
    zeros = (_largest(y, _single_axes(x.marks, y.dim())) == 0).to(torch.int8)
    return _result(x, y, reached - zeros * (UNKNOWN - reached), x.numbers)


def _reduce(name: str, run: _Run, args: Any, kwargs: _Keywords) -> Any:
    if len(args) == 2 and isinstance(args[1], (Partial, Tensor)):
        return _entrywise("maximum", run, args, kwargs) if name in ("max", "min") else None
    x = args[0]
    if (dims := dims_of(name, args, kwargs, x.data.dim())) is None:
        return None
    if name == "cumsum":
        return _result(x, run(), _marks(x).cummax(dims[0]).values, x.numbers)

    def reduced(y: Tensor) -> Any:
        keepdim, numbers = y.dim() == x.data.dim(), x.numbers
        if numbers is not None:
            is_own = all(numbers.shape[dim] == 1 for dim in dims)
            numbers = numbers.amax(dims, keepdim) if is_own else None
        return _settled(_result(x, y, _marks(x).amax(dims, keepdim), numbers))

    return mapped(Tensor, reduced, run())


def _product(name: str, run: _Run, args: Any, kwargs: _Keywords) -> Any:
    if len(args) != 2 + (name == "baddbmm") or any(len(x.shape) < 2 for x in args[-2:]):
        return None
    *added, a, b = args
    x = leaves(Partial, (a, b, added))[0]
    x.tokens.scores += prod(a.shape[:-1]) * b.shape[-1]
    marks = torch.maximum(_reach(a, b, -1), _reach(b, a, -2))
    marks = torch.maximum(marks, _marks(added[0])) if added else marks
    has_rows = isinstance(a, Partial) and a.numbers is not None and a.numbers.shape[-1] == 1
    return _settled(_result(x, run(), marks, a.numbers if has_rows else None))


def _reach(x: Any, other: Any, summed: int) -> Tensor:
    """The marks that one factor gives to a product. `summed` is its axis that is summed over."""
    marks, kept = _marks(x), -3 - summed
    if not marks.dim() or marks.shape[summed] == 1:
        return marks
    if marks.shape[kept] > 1:
        return marks.amax(summed, keepdim=True)
    return (marks.mT * (_marks(other, with_zeros=True) != ZERO)).amax(kept, keepdim=True)


def _join(name: str, run: _Run, args: Any, kwargs: _Keywords) -> Any:
    parts = [_marks(x).expand(x.shape) for x in args[0]]
    marks = getattr(torch, name)(parts, *args[1:], **kwargs)
    return _settled(_result(leaves(Partial, args)[0], run(), marks, None))


def _loss(name: str, run: _Run, args: Any, kwargs: _Keywords) -> Any:
    x, target = args
    if not isinstance(target, Tensor) or target.is_floating_point() or len(x.shape) < 2:
        return None
    return None if (x.unknown().any(1) & (target != kwargs["ignore_index"])).any() else run()


def _move(name: str, function: Any, args: Any, kwargs: _Keywords) -> Any:
    """The marks go where the entries go."""
    x = args[0]
    if not isinstance(x, Partial) or leaves(Partial, args[1:]):
        return None
    result = function(x.data, *args[1:], **kwargs)
    results = [result] if isinstance(result, Tensor) else result
    copies = name in SELECTIONS or bool(leaves(Tensor, args[1:]))

    def moved(notes: Tensor | None) -> list[Any]:
        if notes is None:
            return [None] * len(results)
        if name in RESHAPES:
            return [_reshaped(notes, x.shape, result.shape)]
        if name == "gather" and _stays_in_its_row(
            notes, x, result, argument(args, kwargs, 1, "dim")
        ):
            return [notes]
        if copies and notes is x.numbers:
            return [None]
        found = function(notes.expand(x.shape), *args[1:], **kwargs)
        return [unexpanded(y) for y in leaves(Tensor, found)]

    if results and results[0].dtype != x.data.dtype:
        return None
    parts = zip(results, moved(x.marks), moved(x.numbers), strict=True)
    found = [Partial(x.tokens, *part) for part in parts]
    if not isinstance(result, Tensor):
        return tuple(found)
    return _settled(found[0]) if copies or result.numel() < x.data.numel() else found[0]


def _stays_in_its_row(notes: Tensor, x: Partial, result: Tensor, dim: int) -> bool:
    sizes = list(x.shape)
    sizes[dim] = result.shape[dim]
    return notes.shape[dim] == 1 and result.shape == tuple(sizes)


def _reshaped(notes: Tensor, old: Any, new: Any) -> Tensor:
    """They grow only along the axes that change, and stay small wherever they repeat."""
    head, tail, most = 0, 0, min(len(old), len(new))
    while head < most and old[head] == new[head]:
        head += 1
    while head + tail < most and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    end = len(old) - tail
    before, after, changed = notes.shape[:head], notes.shape[end:], new[head : len(new) - tail]
    if all(size == 1 for size in notes.shape[head:end]):
        return notes.reshape((*before, *[1] * len(changed), *after))
    notes = notes.expand((*before, *old[head:end], *after)).reshape((*before, *changed, *after))
    for axis in range(max(head, 1), head + len(changed)):  # Samples differ in their zeros.
        if notes.shape[axis] > 1 and torch.equal(notes, notes.narrow(axis, 0, 1).expand_as(notes)):
            notes = notes.narrow(axis, 0, 1)
    return notes


_ENTRYWISE = "add sub rsub mul div neg tanh sigmoid clamp maximum minimum where masked_fill clone"
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*CASTS, *_ENTRYWISE.split()], _entrywise),
    **dict.fromkeys([*REDUCTIONS, "cumsum"], _reduce),
    **dict.fromkeys(["matmul", "bmm", "baddbmm"], _product),
    **dict.fromkeys(JOINS, _join),
    **dict.fromkeys(LOSSES, _loss),
    "softmax": _softmax,
}
