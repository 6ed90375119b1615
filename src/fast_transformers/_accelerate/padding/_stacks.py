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
    whole = without_laziness(given)
    if (tokens := _tokens(given["inputs"], given.get("real"))) is None:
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


def without_laziness(given: dict[str, Any]) -> dict[str, Any]:
    """A stack's arguments as whole tensors: with zeros for padding that it hides, or true."""
    for name, x in given.items():
        if type(x) is Lazy and not is_padded(x, given.get(_MASKS.get(name, ""))):
            x.needs_its_padding("a mask does not hide its padding")
    return {name: _whole(x) for name, x in given.items()}


def _whole(x: Any) -> Any:
    if type(x) is Lazy and isinstance(x.form, Rows) and x.scope.is_open:
        return x.form.filled()
    return x.whole() if isinstance(x, Followed) else x
