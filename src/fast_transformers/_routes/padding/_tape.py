"""The calls that were made on real rows alone, so that they can be made again in full."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._support.torch_internals.tensors import version


class Slot(NamedTuple):
    """A result of an earlier call, by the number of that call and its place in the result."""

    call: int
    place: int


def mapped(kinds: Any, function: Callable[[Any], Any], value: Any) -> Any:
    """Nested arguments or results, with `function` applied to each of these kinds."""
    if isinstance(value, kinds):
        return function(value)
    if type(value) is dict:
        return {name: mapped(kinds, function, x) for name, x in value.items()}
    if type(value) in (tuple, list) or type(value).__module__ == "torch.return_types":
        return type(value)([mapped(kinds, function, x) for x in value])
    return value


def leaves(kinds: Any, value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(kinds, found.append, value)
    return found


class Tape:
    def __init__(self) -> None:
        self._calls: list[tuple[Any, Any, bool, torch.dtype | None]] = []
        self._versions: list[tuple[Tensor, int | None]] = []

    def add(self, function: Any, arguments: Any) -> int:
        """`arguments` are (args, kwargs), with a Slot for each lazy tensor."""
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        self._calls.append((function, arguments, torch.is_grad_enabled(), autocast))
        self._versions += [(x, version(x)) for x in leaves(Tensor, arguments)]
        return len(self._calls) - 1

    def play(self, wanted: Collection[Slot]) -> dict[Slot, Tensor]:
        if any(version(x) != before for x, before in self._versions):
            raise RuntimeError(
                "This model needs its padded positions, but has changed a tensor from which they "
                "come. Call it again: from now on it is left alone."
            )
        last_use = {slot: i for i, call in enumerate(self._calls) for slot in leaves(Slot, call[1])}
        values: dict[Slot, Tensor] = {}
        for i, (function, arguments, has_grad, dtype) in enumerate(self._calls):
            args, kwargs = mapped(Slot, values.__getitem__, arguments)
            with (
                torch.set_grad_enabled(has_grad),
                torch.autocast("cpu", dtype, enabled=dtype is not None),
                # These calls came before any checkpoint that is running now.
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
            ):
                results = leaves(Tensor, function(*args, **kwargs))
            values |= {Slot(i, place): x for place, x in enumerate(results)}
            values = {x: y for x, y in values.items() if last_use.get(x, 0) > i or x in wanted}
        return values
