"""Calls that need only the real rows. Each rule gives None for a call that is not of its kind."""

from typing import Any

from torch import Tensor

from ...functional.dense import REPLACEMENTS
from . import _attention, _views
from ._forms import Axes, Rows, Tokens, leaves, mapped
from ._operations import ALONG, DENSE, ELEMENTWISE, JOINS, LOSSES, VIEWS, argument, dims_of


def on_real_rows(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    function = REPLACEMENTS.get(function, function)
    if name in VIEWS:
        return _views.view(function, args, kwargs)
    if name in DENSE or name == "matmul":
        return _dense(name, function, args, kwargs)
    if name in ELEMENTWISE:
        return _elementwise(name, function, args, kwargs)
    if name in _attention.RULES:
        return _attention.RULES[name](*args, **kwargs)
    if name in ALONG:
        return _along(name, function, args, kwargs)
    if name == "repeat":
        return _repeat(*args, **kwargs)
    return _loss(function, *args, **kwargs) if name in LOSSES else None


def mixes_last_axes(name: str, args: Any, kwargs: dict[str, Any]) -> int:
    """How many of them a call in DENSE mixes."""
    return len(argument(args, kwargs, 1, "normalized_shape")) if name.endswith("norm") else 1


def _are_alike(a: Rows, b: Any) -> bool:
    return isinstance(b, Rows) and (a.tokens, a.axes, a.rank) == (b.tokens, b.axes, b.rank)


def _dense(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Rows | None:
    candidates = args if name == "rowwise" else args[:1]
    x = next((x for x in candidates if isinstance(x, Rows)), None)
    if x is None or max(x.axes) >= x.rank - mixes_last_axes(name, args, kwargs):
        return None
    if name == "rowwise":  # All its tensors have a row for each token.
        given = [_rows_like(x, other) for other in args]
        return None if any(y is None for y in given) else x.holding(function(*given))
    weights = leaves((Rows, Tensor), (args[1:], kwargs))
    if any(isinstance(w, Rows) for w in weights):
        return None
    if name in ("linear", "matmul") and [w.dim() for w in weights] not in ([2], [2, 1], [1, 2]):
        return None
    return x.holding(function(x.data, *args[1:], **kwargs))


def _rows_like(x: Rows, other: Rows | Tensor) -> Tensor | None:
    if isinstance(other, Rows):
        return other.data if _are_alike(x, other) else None
    return x.tokens.take(other, x.axes) if other.shape[:-1] == x.shape[:-1] else None


def _elementwise(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Rows | None:
    operands = [x for x in (*args, *kwargs.values()) if isinstance(x, (Rows, Tensor))]
    first = next(x for x in operands if isinstance(x, Rows))
    ranks = [x.rank if isinstance(x, Rows) else x.dim() for x in operands]
    tokens, rank = first.tokens, max(ranks)
    axes = tuple(axis + rank - first.rank for axis in first.axes)
    given = {}
    for x, own_rank in zip(operands, ranks, strict=True):
        lacking = (None,) * (rank - own_rank)
        if isinstance(x, Rows):
            if x.tokens is not tokens or tuple(axis + len(lacking) for axis in x.axes) != axes:
                return None
            given[id(x)] = x.data[(slice(None), *lacking)] if lacking else x.data
        elif own_rank > rank - 1 - max(axes):  # Otherwise it broadcasts over the rows as it is.
            whole = x[lacking]
            if all(whole.shape[axis] == 1 for axis in axes):
                given[id(x)] = whole.squeeze(axes)[None]
            elif _may_hide_padding(name, tokens, axes, whole):
                return None
            else:
                given[id(x)] = tokens.take(whole, axes)
    data = function(
        *[given.get(id(x), x) for x in args], **{k: given.get(id(x), x) for k, x in kwargs.items()}
    )
    return Rows(tokens, axes, data) if isinstance(data, Tensor) and data.is_cpu else None


def _may_hide_padding(name: str, tokens: Tokens, axes: Axes, operand: Tensor) -> bool:
    """Whether it looks like the mask. `_partial` then finds out which entries that makes known."""
    if name in ("where", "masked_fill"):
        return not operand.is_floating_point()
    if name not in ("mul", "multiply", "add"):
        return False
    real, padded = (tokens.take(operand, axes, x[-1:]) for x in (tokens.places, tokens.padding))
    hides = padded <= _attention.lowest(operand.dtype) if name == "add" else padded == 0
    return bool(hides.all() and real.amin() == real.amax())


def _along(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    parts = list(args[0]) if name in JOINS else [args[0]]
    x = next((part for part in parts if isinstance(part, Rows)), None)
    if x is None or leaves((Rows, Tensor), (args[1:], kwargs)):
        return None
    if name == "cat":  # A cache starts by joining its keys to nothing.
        parts = [y for y in parts if y.shape != (0,) or y.dtype != x.data.dtype]
        if len(parts) == 1:
            return x.holding(x.data.clone())
    dims = dims_of(name, args, kwargs, x.rank + (name == "stack"))
    if dims is None or not all(_are_alike(x, part) for part in parts):
        return None
    axes = tuple(axis + (axis >= dims[0]) for axis in x.axes) if name == "stack" else x.axes
    if set(dims) & set(axes):
        return None
    own = [1 + dim - sum(axis < dim for axis in axes) for dim in dims]
    place, data = ALONG[name][0], [part.data for part in parts]
    given = [data if name in JOINS else data[0], *args[1:]]
    if place < len(given):
        given[place] = own if isinstance(given[place], (tuple, list)) else own[0]
    else:
        kwargs = kwargs | {"dim": own if isinstance(kwargs.get("dim"), (tuple, list)) else own[0]}

    def as_rows(y: Tensor) -> Rows:
        gone = dims if y.dim() < x.data.dim() else ()
        return Rows(x.tokens, tuple(axis - sum(dim < axis for dim in gone) for axis in axes), y)

    return mapped(Tensor, as_rows, function(*given, **kwargs))


def _repeat(x: Rows, *counts: Any) -> Rows | None:
    counts = tuple(counts[0]) if isinstance(counts[0], (tuple, list)) else counts
    if len(counts) != x.rank or any(counts[axis] != 1 for axis in x.axes):
        return None
    return x.holding(x.data.repeat(1, *(n for axis, n in enumerate(counts) if axis not in x.axes)))


def _loss(function: Any, x: Any, target: Any, **options: Any) -> Tensor | None:
    """A sum or a mean over classes (N, C, ...), in which every padded position is ignored."""
    if not isinstance(x, Rows) or leaves(Rows, (target, options)) or target.is_floating_point():
        return None
    if 0 not in x.axes or 1 in x.axes or target.shape != x.shape[:1] + x.shape[2:]:
        return None
    axes = tuple(max(axis - 1, 0) for axis in x.axes)
    ignored = x.tokens.take(target, axes, x.tokens.padding) == options["ignore_index"]
    if options["reduction"] == "none" or options["reduce"] is not None or not ignored.all():
        return None
    return function(x.data, x.tokens.take(target, axes), **options)  # type: ignore[no-any-return]
