"""A stack of our own layers among lazy tensors. It knows how to leave out padding exactly."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._forms import Rows, Tokens
from ._lazy import Followed, Lazy, Marked
from ._scope import current
from ._tape import Slot

#: The sequences that a stack takes, and the masks that keep their padding from real tokens.
_MASKS = {"inputs": "real", "memory": "memory_real"}


def _tokens(x: Any, real: Tensor | None) -> Tokens | None:
    """Those of a sequence (N, L, ...) that may skip its padding, which is what `real` hides."""
    scope, form = current.scope, x.form if type(x) is Lazy else x
    if scope is None or scope.why_not or real is None or not isinstance(form, (Rows, Marked)):
        return None
    tokens = form.tokens
    is_usual = tokens in scope.masks and form.axes == tokens.usual_axes()
    return tokens if is_usual and torch.equal(tokens.real, real) else None


def is_padded(x: Any, real: Tensor | None) -> bool:
    return _tokens(x, real) is not None


def through_stack(
    stack: Callable[..., Any], given: dict[str, Any], weights: Sequence[Tensor], draws: bool
) -> Any:
    """stack(**given), which takes `skip_padding` too. The rest is as for `rowwise`."""
    hidden = {name: _tokens(given.get(name), given.get(mask)) for name, mask in _MASKS.items()}
    if all(type(x) is not Lazy or hidden.get(name) for name, x in given.items()):
        whole = {name: _with_any_padding(x) for name, x in given.items()}
    else:
        whole, hidden = {name: _true(x) for name, x in given.items()}, {}
    if (tokens := hidden.get("inputs")) is None:
        return stack(**whole)
    scope, axes = current.scope, tokens.usual_axes()
    assert scope is not None
    rows = Rows(tokens, axes, tokens.take(stack(**whole, skip_padding=True), axes))
    kept = {
        name: x.slot if type(x) is Lazy else scope.tape.kept(whole[name])
        for name, x in given.items()
        if x is not None
    }
    scope.has_skipped = True
    number = scope.record(stack, ((), kept), weights, rows if draws else None)
    return Lazy.of(rows, scope, Slot(number, 0))


def _with_any_padding(x: Any) -> Any:
    if type(x) is Lazy and isinstance(x.form, Rows):
        return x.form.filled()
    return x.whole() if isinstance(x, Followed) else x


def _true(x: Any) -> Any:
    if type(x) is Lazy:
        x.needs_its_padding("a mask does not hide its padding")
    return x.whole() if isinstance(x, Followed) else x
