"""Which rule a call gets. One that has none is left as it came, to be made in full."""

from typing import Any

from torch import Tensor

from . import _views
from ._forms import Axes, Form, Partial, Rows, Tokens, leaves, mapped
from ._operations import DENSE, ELEMENTWISE, VIEWS, dims_of
from ._partial import on_whole_tensors
from ._rowwise import mixes_last_axes, on_real_rows

_MISTAKES = RuntimeError, IndexError, TypeError, ValueError
_PRODUCTS = "mul", "matmul", "bmm", "baddbmm"


def is_known(form: Form) -> bool:
    return isinstance(form, Tensor) or (isinstance(form, Partial) and form.is_known())


def by_rule(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a call on forms, as forms. None if no rule covers it."""
    kinds = set(map(type, leaves((Rows, Partial), (args, kwargs))))
    # A product stays whole, since a factor's zeros may make its padding known.
    prefers_rows = Rows in kinds and not (Partial in kinds and name in _PRODUCTS)
    on_rows = _on_rows if Partial in kinds else on_real_rows
    try:
        for rule in (on_rows, on_whole_tensors)[:: 1 if prefers_rows else -1]:
            if (result := rule(name, function, args, kwargs)) is not None:
                return result
    except _MISTAKES:  # If the mistake is the model's, it should meet torch's own message.
        pass
    return None


def _on_rows(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def as_rows(x: Partial) -> Form:
        if x.is_known() and name not in DENSE:
            return x.data
        return x.as_rows() or (x.data if x.is_known() else x)

    arguments = mapped(Partial, as_rows, (args, kwargs))
    if leaves(Partial, arguments) or not leaves(Rows, arguments):
        return None
    return on_real_rows(name, function, *arguments)


def in_place_by_rule(
    name: str, function: Any, args: Any, kwargs: dict[str, Any], may_overwrite: bool
) -> Rows | Partial | None:
    """What an elementwise call makes of its first argument."""
    before = args[0]
    # The scores of attention are too large to copy.
    if not (
        may_overwrite
        and name == "add"
        and isinstance(before, Partial)
        and not leaves((Rows, Partial), args[1:])
    ):
        if "inplace" in kwargs:
            kwargs = kwargs | {"inplace": False}
        elif (function := getattr(Tensor, name, None)) is None:
            return None
    after = by_rule(name, function, args, kwargs)
    if not isinstance(after, (Rows, Partial)) or tuple(after.shape) != tuple(before.shape):
        return None
    if after.data.dtype != before.data.dtype and not before.data.is_floating_point():
        return None
    after.data = after.data.to(before.data.dtype)
    return after


def axes_of_result(
    name: str,
    function: Any,
    args: Any,
    kwargs: dict[str, Any],
    tokens: Tokens,
    axes: Axes,
    x: Tensor,
    result: Tensor,
) -> Axes | None:
    """Where a call has put the tokens of a whole tensor x, if it keeps each apart."""
    found: Axes | None = None
    is_first = bool(args) and args[0] is x
    if name in ELEMENTWISE or name == "masked_scatter":
        found = tuple(axis + result.dim() - x.dim() for axis in axes)
    elif name in VIEWS and is_first:
        found = _views.axes_after(tokens, axes, function, args, kwargs)
    elif name in DENSE and is_first:
        found = axes if max(axes) < x.dim() - mixes_last_axes(name, args, kwargs) else None
    elif name in ("embedding", "one_hot") and is_first:
        found = axes
    elif name in ("cat", "concat"):
        found = axes if set(dims_of(name, args, kwargs, x.dim()) or axes).isdisjoint(axes) else None
    return found if found and min(found) >= 0 and tokens.are_along(found, result.shape) else None
