"""The calls that were made without padding, so that they can be made again in full."""

import ctypes
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ..._support.torch_internals.backward import in_checkpoint
from ..._support.torch_internals.tensors import base_of, is_strided, stored_in, version
from ._forms import Partial, Rows, leaves, mapped, unexpanded

_SAMPLED_BYTES = 256


@dataclass(frozen=True, slots=True)
class Slot:
    """A result of an earlier call, by the number of that call and its place in the result."""

    call: int
    place: int


class _Call(NamedTuple):
    function: Any
    arguments: Any  # (args, kwargs), with a Slot for each lazy tensor.
    has_grad: bool
    is_inference: bool
    autocast: torch.dtype | None
    drawn: Rows | Partial | None  # The result, if it was random.


class Tape:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._copies: dict[Any, deque[Tensor]] = defaultdict(lambda: deque(maxlen=4))
        self._weights: dict[int, tuple[Tensor, Any]] = {}
        self._sums: dict[int, tuple[Tensor, str]] = {}  # A change through `.data` has no version.

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def is_random(self) -> bool:
        return any(call.drawn is not None for call in self._calls)

    def kept(self, x: Tensor) -> Tensor:
        """x as it is now. The model may change its own in place, and torch not even count that."""
        if type(x) is not Tensor or isinstance(base_of(x), nn.Parameter):  # Too large to copy.
            self.depends_on([x])
            if is_strided(x) and id(x) not in self._sums:
                self._sums[id(x)] = x, _checksum(x)
            return x
        # Each layer may be given a new mask with the same entries, and all share one copy.
        history = (x.grad_fn or id(x), x.output_nr) if x.requires_grad else None
        copies = self._copies[history, x.shape, x.stride(), x.dtype]
        for copy in copies:
            if _are_equal(x, copy):
                return copy
        with torch.set_grad_enabled(x.requires_grad):
            copies.appendleft(
                x.clone() if x.requires_grad else unexpanded(x).clone().expand(x.shape)
            )
        return copies[0]

    def depends_on(self, weights: Iterable[Tensor]) -> None:
        for x in weights:
            if id(x) not in self._weights:
                self._weights[id(x)] = x, _marks(x)

    def add(self, function: Any, arguments: Any, drawn: Rows | Partial | None = None) -> int:
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast
        self._calls.append(_Call(function, arguments, *modes, drawn))
        return len(self._calls) - 1

    def play(
        self, wanted: Collection[Slot], stand_in: Callable[[Tensor], Tensor] = lambda x: x
    ) -> dict[Slot, Tensor]:
        """The true tensors of these slots. `stand_in` may replace the calls' other tensors."""
        if any(_marks(x) != before for x, before in self._weights.values()) or any(
            _checksum(x) != before for x, before in self._sums.values()
        ):
            raise RuntimeError(
                "This model needs its padded positions, but has changed a weight from which they "
                "come. Call it again: from now on it is left alone."
            )
        uses = ((i, leaves(Slot, call.arguments)) for i, call in enumerate(self._calls))
        last_use = {slot: i for i, slots in uses for slot in slots}
        values: dict[Slot, Tensor] = {}
        for i, call in enumerate(self._calls):
            arguments = mapped(Tensor, stand_in, call.arguments)
            results = _repeat(call, *mapped(Slot, values.__getitem__, arguments))
            values |= {Slot(i, place): x for place, x in enumerate(results)}
            values = {x: y for x, y in values.items() if last_use.get(x, 0) > i or x in wanted}
        return values


def _marks(weight: Tensor) -> list[Any]:
    """What shows that it was changed or moved, at a cost that does not grow with its size.

    An update through `.data`, as of a moving average, shows only in its bytes.
    """
    marks: list[Any] = []
    for x in stored_in(weight):
        marks += x.dtype, x.shape, version(x)
        if is_strided(x):
            start, middle = int(x.storage_offset()) * x.itemsize, x.nbytes // 2
            # Its storage may have been freed under it, or hold less than it seems to.
            size = min(x.nbytes, x.untyped_storage().nbytes() - start) - middle
            sample = ctypes.string_at(x.data_ptr() + middle, min(max(size, 0), _SAMPLED_BYTES))
            marks += x.data_ptr(), x.stride(), sample
    return marks


def _checksum(x: Tensor) -> str:
    """As text, so that NaN equals NaN."""
    return str(x.detach().sum(dtype=torch.promote_types(x.dtype, torch.float32)).item())


def _are_equal(x: Tensor, copy: Tensor) -> bool:
    a, b = unexpanded(x.detach()), unexpanded(copy.detach())
    if a.shape == b.shape and a.is_contiguous() and b.is_contiguous() and a.nbytes % 8 == 0:
        with suppress(RuntimeError):  # Words are quicker to compare, but must be aligned.
            a, b = a.view(-1).view(torch.int64), b.view(-1).view(torch.int64)
    return torch.equal(a, b)


def _repeat(call: _Call, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(call.is_inference))
        stack.enter_context(torch.set_grad_enabled(call.has_grad))
        stack.enter_context(torch.autocast("cpu", call.autocast, call.autocast is not None))
        if in_checkpoint():  # These calls came before it.
            stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda x: x))
        results = leaves(Tensor, call.function(*args, **kwargs))
        if call.drawn is None:
            return results
        # Real tokens keep the dropout that the model has seen.
        first = call.drawn.filled() if isinstance(call.drawn, Rows) else call.drawn.data
        joined = torch.where(call.drawn.unknown(), results[0], first)
        return [(results[0] if kwargs.get("inplace") else results[0].clone()).copy_(joined)]
