"""Watches some work once, and notes each kernel call and where its tensors came from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._support.torch_functions import writes
from .._support.torch_internals.modes import without_function_modes
from .._support.torch_internals.tensors import is_strided, ordinary
from ..backends import native
from ._operations import COPIES, METADATA, VIEWS, Unrecordable, as_kernel_calls, tensors_in
from ._recording import Growth, Recording, other_sizes
from ._scratch import aligned, share_slots
from .cache import extend, keep_up, time_axis


@dataclass(eq=False)
class _Memory:
    """What a tensor and its views lie in."""

    kind: str  # "weight", "constant", "input", "scratch" or "cache"
    tensor: Tensor
    index: int = 0  # Among the inputs, or among the growths.
    # Scratch memory either lies at an offset, or is returned and so allocated in each run.
    offset: int | None = None
    place: int | None = None


class _Recorder(TorchFunctionMode):
    records_kernels, is_symbolic = True, False

    def __init__(self, inputs: list[Tensor], weights: Sequence[Tensor], packed: list[Any]) -> None:
        super().__init__()
        self._inputs, self._packed = inputs, packed
        self.records_module = bool(weights)
        self._calls: list[tuple[str, Mapping[str, Any]]] = []
        self._growths: list[Growth] = []
        self._equally_long: set[tuple[int, int]] = set()
        # By id: the tensor, its memory and, for a cache, which of its axes each axis is.
        self._known: dict[int, tuple[Tensor, _Memory, list[int]]] = {}
        for x in weights:
            self._note(x, _Memory("weight", x))
        for index, x in enumerate(inputs):
            self._note(x, _Memory("input", x, index))
        self.failed = len(self._known) < len(set(map(id, weights))) + len(inputs)

    def _note(self, x: Tensor, memory: _Memory, axes: list[int] | None = None) -> None:
        self._known[id(x)] = x, memory, list(range(x.dim())) if axes is None else axes

    def _memory(self, x: Tensor) -> _Memory:
        if id(x) not in self._known:
            raise Unrecordable
        return self._known[id(x)][1]

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """What cannot be recorded spoils the recording, and never the step."""
        try:
            self._calls += [(layout.kernel, fields) for layout, fields in self._packed]
            self._packed.clear()
            yield
        except Unrecordable:
            self.failed = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if not self.failed and (name not in METADATA or isinstance(result, Tensor)):
            with self._noting():
                self._note_operation(name, args, kwargs or {}, result)
        return result

    def _note_operation(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        operands, results = tensors_in([*args, *kwargs.values()]), tensors_in([result])
        if name == "new_empty":
            return self._note(result, _Memory("scratch", result))
        if writes(name):
            raise Unrecordable
        memories = list(map(self._memory, operands))
        if all(x.kind == "constant" for x in memories) and (operands or name in ("arange", "ones")):
            for x in results:
                self._note(x, _Memory("constant", x))
        elif name in VIEWS | COPIES and results and _share_memory(operands[0], *results):
            for x in results:
                self._note(x, memories[0], self._axes_after(name, operands[0], args, x))
        elif isinstance(result, Tensor) and all(x.kind != "cache" for x in memories):
            if id(result) in self._known:  # It was changed in place.
                raise Unrecordable
            self._note(result, _Memory("scratch", result))
            for fields in as_kernel_calls(name, args, kwargs, result, self._like):
                native.run_kernel("elementwise", fields)  # It must round as the replays will.
        else:
            raise Unrecordable
        return None

    def _like(self, view: Tensor, of: Tensor | None) -> Tensor:
        """Makes known a view of a known tensor, or with None a constant."""
        self._note(view, _Memory("constant", view) if of is None else self._memory(of))
        return view

    def _axes_after(self, name: str, x: Tensor, args: Any, view: Tensor) -> list[int] | None:
        _, memory, axes = self._known[id(x)]
        if memory.kind != "cache":
            return None
        axes = list(axes)
        if name == "transpose":
            axes[args[1]], axes[args[2]] = axes[args[2]], axes[args[1]]
        elif name != "expand" or view.shape != x.shape:
            raise Unrecordable
        return axes

    def extend(self, cache: Tensor, new: Tensor, kept: int | None) -> Tensor:
        """`cache.extend`, in two parts for a replay: Python makes room, and a kernel fills it."""
        with without_function_modes():
            extended = extend(cache, new, kept)
            with self._noting():
                if self.failed or cache.dtype is torch.float64:
                    raise Unrecordable
                memory = self._memory(cache)
                is_token = new.shape[time_axis(new)] == 1 and cache.dtype == new.dtype
                if memory.kind != "input" or memory.tensor is not cache or not is_token:
                    raise Unrecordable
                if not cache.numel() or other_sizes(cache) != other_sizes(new):
                    raise Unrecordable
                self._note(extended, _Memory("cache", extended, len(self._growths)))
                self._growths.append(Growth(memory.index, kept, cache.dtype, other_sizes(cache)))
                native.run_kernel("append", {"cache": extended, "token": new})
        return extended

    def keep_up(self, entries: Tensor, cache: Tensor, every: int) -> Tensor:
        """`cache.keep_up`. A replay makes room likewise."""
        with without_function_modes():
            longer = keep_up(entries, cache, every).detach()  # Known apart from the input.
            with self._noting():
                memory, leader = self._memory(entries), self._memory(cache)
                if memory.kind != "input" or memory.tensor is not entries or leader.kind != "cache":
                    raise Unrecordable
                growth = Growth(memory.index, None, entries.dtype, other_sizes(entries))
                growth.follows = self._growths[leader.index].input, every
                self._note(longer, _Memory("cache", longer, len(self._growths)))
                self._growths.append(growth)
        return longer

    def holds_up_to(self, cache: Tensor, length: int) -> None:
        """The step would take another path if this were longer. Only a cache can be."""
        with self._noting():
            if (memory := self._memory(cache)).kind == "cache":
                growth = self._growths[memory.index]
                growth.longest = min(growth.longest, length)

    def finish(self, result: Any) -> Recording | None:
        with self._noting():
            if not self.failed and self._calls:
                return self._recording(result)
        return None

    def _recording(self, result: Any) -> Recording:
        fresh = tensors_in([result])
        fresh = [x for x in fresh if self._memory(x).kind == "scratch"]
        for place, x in enumerate(fresh, len(self._inputs)):
            memory = self._memory(x)
            if memory.place is not None or not _covers(x, memory.tensor):
                raise Unrecordable
            memory.place = place
        first_cache = len(self._inputs) + len(fresh)
        value = 1 + first_cache
        for growth in self._growths:
            growth.values, value = value, value + 3 + len(growth.other_sizes)
        scratch_bytes = self._lay_out_scratch()
        calls = [(kernel, fields, list(self._patches(fields))) for kernel, fields in self._calls]

        def places(part: Any) -> Any:
            if not isinstance(part, Tensor):
                return type(part)([places(x) for x in part])
            memory = self._memory(part)
            if memory.place is not None:
                return memory.place
            if memory.tensor is not part or memory.kind not in ("input", "cache"):
                raise Unrecordable
            return memory.index + (first_cache if memory.kind == "cache" else 0)

        recording = Recording(
            native.Program(calls, scratch_bytes),
            [x for x, memory, _ in self._known.values() if memory.kind in ("weight", "constant")],
            [x.new_empty(x.shape) for x in fresh],
            self._growths,
            self._equally_long,
            places(result),
        )
        recording.expect(self._inputs)
        return recording

    def _lay_out_scratch(self) -> int:
        used = (map(self._memory, tensors_in(fields.values())) for _, fields in self._calls)
        slots, sizes = share_slots(
            [
                {
                    x: aligned(x.tensor.nbytes)
                    for x in own
                    if x.kind == "scratch" and x.place is None
                }
                for own in used
            ]
        )
        offsets = list(accumulate(sizes, initial=0))
        for memory, slot in slots.items():
            memory.offset = offsets[slot]
        return offsets[-1]

    def _patches(self, fields: Mapping[str, Any]) -> Iterator[native.Patch]:
        caches: list[Growth] = []
        for name, x in fields.items():
            if not isinstance(x, Tensor) or not x.numel():
                continue
            _, memory, axes = self._known[id(x)]
            start = x.data_ptr() - memory.tensor.data_ptr()
            if memory.kind == "cache":
                growth = self._growths[memory.index]
                caches += [] if growth.follows else [growth]
                yield name, native.ADDRESS, 0, growth.values
                yield name, native.SIZES + axes.index(time_axis(x)), 0, growth.values + 1
                for axis, origin in enumerate(axes):
                    yield name, native.STRIDES + axis, 0, growth.values + 2 + origin
            elif memory.kind == "input":
                if any(growth.input == memory.index for growth in self._growths):
                    raise Unrecordable
                yield name, native.ADDRESS, start, 1 + memory.index
            elif memory.place is not None:
                yield name, native.ADDRESS, start, 1 + memory.place
            elif memory.offset is not None:
                yield name, native.ADDRESS, memory.offset + start, native.SCRATCH
        if caches and "offset" in fields:  # The one query stands at the last key.
            yield "offset", 0, -1, caches[0].values + 1
        self._equally_long |= {(caches[0].input, other.input) for other in caches[1:]}


def record(
    code: Callable[[list[Tensor]], Any], inputs: list[Tensor], weights: Sequence[Tensor]
) -> tuple[Any, Recording | None]:
    """The result of code(inputs), and a recording of it if all its work can be repeated."""
    if not (all(map(is_strided, inputs)) and ordinary(*inputs, *weights)):
        return None, None
    with native.packed_calls() as packed:
        recorder = _Recorder(inputs, weights, packed)
        with recorder:
            result = code(inputs)
        return result, recorder.finish(result)


def _share_memory(x: Tensor, *views: Tensor) -> bool:
    return all(
        view.untyped_storage().data_ptr() == x.untyped_storage().data_ptr() for view in views
    )


def _covers(view: Tensor, whole: Tensor) -> bool:
    is_all = view.data_ptr() == whole.data_ptr() and view.nbytes == whole.nbytes
    return is_all and view.is_contiguous()
