"""Runs some code on stand-ins whose sizes are symbols, and notes the kernel calls that it asks for.

Nothing is computed. A stand-in has no values to read and no number to branch on, so what the code
does with one, it does with any input.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._support.torch_functions import names, writes
from .._support.torch_internals.modes import without_function_modes
from .._support.torch_internals.tensors import is_strided, share_memory
from ._operations import COPIES, METADATA, VIEWS, Unrecordable, arithmetic, check_dtypes, tensors_in
from ._pass_recording import Memory, PassRecording, Place, Preparation
from ._sizes import Size, parts, same
from ._views import RULES, NeedsCopy, View, listed

#: A stand-in answers these as its tensor would.
_OWN_ANSWERS = names(
    """dtype device layout is_cpu is_cuda is_meta is_mps is_nested requires_grad ndim dim
    is_floating_point element_size is_neg _is_zerotensor"""
)
_ANSWERS: dict[str, Callable[..., Any]] = {
    "shape": lambda view: torch.Size(view.shape),
    "size": lambda view, *dim: view.shape[dim[0]] if dim else torch.Size(view.shape),
    "stride": lambda view, *dim: view.strides[dim[0]] if dim else view.strides,
    "numel": lambda view: prod(view.shape),
    "__len__": lambda view: view.shape[0],
    "is_contiguous": View.is_contiguous,
}
_CONVERSIONS = names("contiguous clone detach to float long type_as")
_CONSTANTS = names("arange ones tensor")


class PassRecorder(TorchFunctionMode):
    records_kernels = records_module = is_symbolic = True

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self._calls: list[tuple[str, dict[str, Any]]] = []
        self._preparations: dict[Any, tuple[Preparation, Tensor | None]] = {}
        self._given: list[Place] = []  # The inputs, and then what is prepared from them.
        # By id. Each entry keeps its tensor alive.
        self._places: dict[int, tuple[Tensor, Place]] = {}
        self._real = {id(x): (x, "weight") for x in weights}

    def given(
        self, shape: Sequence[Any], dtype: torch.dtype, strides: Sequence[Any] = ()
    ) -> Tensor:
        """A stand-in for the next tensor that each replay is given, by default contiguous."""
        view = View(tuple(shape), tuple(strides)) if strides else View.dense(shape)
        self._given.append(Place(Memory(index=len(self._given)), view, dtype))
        return self._stand_in(self._given[-1])

    def finish(self, result: Any) -> PassRecording:
        constants = [x for x, kind in self._real.values() if kind == "constant"]
        preparations = [preparation for preparation, _ in self._preparations.values()]
        results = list(map(self._place, result if type(result) is tuple else [result]))
        return PassRecording(self._calls, preparations, results, constants)

    def note_call(self, kernel: str, fields: Mapping[str, Any]) -> None:
        with without_function_modes():
            placed = {name: self._place(x) for name, x in fields.items() if isinstance(x, Tensor)}
        self._calls.append((kernel, {**fields, **placed}))

    def beforehand(
        self,
        function: Callable[..., Any],
        *args: Any,
        shape: Sequence[Any] | None = None,
        dtype: torch.dtype = torch.int64,
    ) -> Any:
        """Has each replay call function(*args) first, once however often it is asked for.

        Its tensors must be whole inputs, or the results of such calls. With a `shape`, it returns a
        tensor of that shape and dtype. Otherwise it is a check.
        """
        known = [self._whole(x) if isinstance(x, Tensor) else x for x in args]
        key = function, *((Size, parts(x)) if isinstance(x, Size) else (type(x), x) for x in known)
        if key not in self._preparations:
            with without_function_modes():
                result = None if shape is None else self.given(shape, dtype)
            self._preparations[key] = Preparation(function, known, shape, dtype), result
        return self._preparations[key][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        asks = name in METADATA
        name = func.__self__.__name__ if name == "__get__" else name
        if args and id(args[0]) in self._places:
            if name in _OWN_ANSWERS:
                return func(*args, **kwargs)
            if name in _ANSWERS:
                return _ANSWERS[name](self._place(args[0]).view, *args[1:], **kwargs)
        elif asks and not isinstance(answer := func(*args, **kwargs), Tensor):
            return answer
        if writes(name) or "out" in kwargs:
            raise Unrecordable(f"{name} writes.")
        operands = tensors_in([*args, *kwargs.values()])
        if name == "new_empty" and kwargs.keys() <= {"dtype"}:
            return self._new(listed(args[1:]), kwargs.get("dtype") or args[0].dtype)
        if name == "arange" and len(args) == 1 and isinstance(args[0], Size):
            like = func(0, **kwargs)
            return self.beforehand(_arange, args[0], like.dtype, shape=args, dtype=like.dtype)
        is_real = all(id(x) in self._real for x in operands) and not _has_symbols(args)
        if is_real and (result := self._as_it_is(func, name, args, kwargs, operands)) is not None:
            return result
        if name in RULES:
            return self._viewed(args[0], lambda view: RULES[name](view, *args[1:], **kwargs))
        if name == "cat":
            return self._joined(*args, **kwargs)
        if name in _CONVERSIONS:
            return self._converted(name, args[0], func(*args, **kwargs))
        operation, operands = arithmetic(name, args, kwargs)
        return self._computed(operation, operands, func(*args, **kwargs).dtype)

    def _as_it_is(self, func: Any, name: str, args: Any, kwargs: Any, operands: Any) -> Any:
        """The true result, if it is a constant or a view of a weight. Otherwise None."""
        if all(self._real[id(x)][1] == "constant" for x in operands):
            if not operands and name not in _CONSTANTS:
                raise Unrecordable(f"{name} may give another result each time.")
            result, kind = func(*args, **kwargs), "constant"
        elif name in VIEWS | COPIES | RULES.keys():
            result, kind = func(*args, **kwargs), "weight"
            if not all(share_memory(x, args[0]) for x in tensors_in([result])):
                return None
        else:
            return None
        self._real |= {id(x): (x, kind) for x in tensors_in([result])}
        return result

    def _stand_in(self, place: Place) -> Tensor:
        """Its axes are of size 1, so that torch itself can say which dtype a result has."""
        x = torch.ones((1,) * len(place.view.shape), dtype=place.dtype, device="cpu")
        self._places[id(x)] = x, place
        return x

    def _new(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        return self._stand_in(Place(Memory(prod(shape) * dtype.itemsize), View.dense(shape), dtype))

    def _place(self, x: Tensor) -> Place:
        if id(x) in self._places:
            return self._places[id(x)][1]
        if id(x) not in self._real or not is_strided(x) or (x.numel() and not x.data_ptr()):
            raise Unrecordable("A tensor is neither an input nor a weight, nor made of those.")
        return Place(Memory(address=x.data_ptr()), View(tuple(x.shape), x.stride()), x.dtype)

    def _whole(self, x: Tensor) -> Memory:
        memory, view, _ = self._places[id(x)][1]
        if memory.index is None or view.key() != self._given[memory.index].view.key():
            raise Unrecordable("Only whole inputs are known before the kernels run.")
        return memory

    def _viewed(self, x: Tensor, rule: Callable[[View], Any]) -> Any:
        try:
            found = rule(self._place(x).view)
        except NeedsCopy:
            return self._viewed(self._computed("copy", [x], x.dtype), rule)
        if isinstance(found, View):
            return self._stand_in(self._place(x)._replace(view=found))
        return tuple(self._stand_in(self._place(x)._replace(view=view)) for view in found)

    def _converted(self, name: str, x: Tensor, like: Tensor) -> Tensor:
        """No kernel changes ids or a mask, so those can stand for their own copies."""
        place = self._place(x)
        if not like.is_cpu:
            raise Unrecordable("A tensor leaves the CPU.")
        is_copy = name == "contiguous" or not share_memory(like, x)
        may_stay = place.view.is_contiguous() and (like is x or not x.is_floating_point())
        if like.dtype is not x.dtype or (is_copy and not may_stay):
            return self._computed("copy", [x], like.dtype)
        return x if like is x else self._stand_in(place)

    def _computed(self, operation: str, operands: Sequence[Any], dtype: torch.dtype) -> Tensor:
        y = self._new(_broadcast([self._place(x).view.shape for x in tensors_in(operands)]), dtype)
        self._fill(self._place(y), operation, operands)
        return y

    def _joined(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        """`torch.cat`, along an axis of a fixed size."""
        shapes = [list(self._place(x).view.shape) for x in tensors]
        sizes = [shape[dim] for shape in shapes]
        for shape in shapes:
            shape[dim] = sum(sizes)
        if any(shape != shapes[0] for shape in shapes):
            raise Unrecordable("The other axes differ.")
        y = self._new(shapes[0], torch.cat([x.new_empty(0) for x in tensors]).dtype)
        whole = self._place(y)
        for x, view in zip(tensors, whole.view.split(sizes, dim), strict=True):
            self._fill(whole._replace(view=view), "copy", [x])
        return y

    def _fill(self, target: Place, operation: str, operands: Sequence[Any]) -> None:
        if target.dtype is torch.int64 and operation == "copy":
            operation, operands = "add", [*operands, 0]
        wide, shape = check_dtypes(operation, operands, target.dtype), target.view.shape
        if len(shape) > 4:
            raise Unrecordable("The kernels take four axes at most.")
        tensors = (x if isinstance(x, Tensor) else self._constant(x, wide) for x in operands)
        full = (*[1] * (4 - len(shape)), *shape)
        y, a, *b = (
            x._replace(view=x.view.expand(full)) for x in (target, *map(self._place, tensors))
        )
        fields = {"operation": operation, "a": a, "b": b[0] if b else None, "y": y}
        self._calls.append(("elementwise", fields))

    def _constant(self, number: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(number, Size):
            raise Unrecordable("A size is used as a value.")
        x = torch.tensor(number, dtype=dtype, device="cpu")
        self._real[id(x)] = x, "constant"
        return x


def _arange(count: int, dtype: torch.dtype) -> Tensor:
    return torch.arange(count, dtype=dtype, device="cpu")


def _has_symbols(x: Any) -> bool:
    if isinstance(x, (tuple, list)):
        return any(map(_has_symbols, x))
    return isinstance(x, Size)


def _broadcast(shapes: Sequence[Sequence[Any]]) -> list[Any]:
    """Along each axis, the first size other than 1. `View.expand` checks the others."""
    axes = range(-max(map(len, shapes)), 0)
    sizes = ([x[i] for x in shapes if len(x) >= -i and not same(x[i], 1)] for i in axes)
    return [found[0] if found else 1 for found in sizes]
