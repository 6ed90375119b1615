"""The `weight` of a quantised layer: a matrix of floats to whoever asks, and bytes in memory."""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._support.torch_functions import QUESTIONS, names, writes
from .._support.torch_internals.exporting import as_constant, in_onnx_export
from .._support.torch_internals.modes import as_plain_tensors, map_instances
from .._support.torch_internals.tensors import without_memory
from .._support.values import require
from ..backends.int8 import pack, rescale, unpack, upgraded
from ..functional import int8
from ..functional.dense import activate

_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
_ENTRIES_AT_ONCE = 1 << 20  # Unpacking takes several times the memory of its result.
_METADATA = QUESTIONS | names("_is_view untyped_storage __hash__ __dir__")
_VIEWS = names("data T mT H mH real")  # The properties that are no metadata.


def refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"A quantised layer cannot {what}. To keep it out of int8, use "
        "quantize(model, exclude=[name]), or do that before quantising."
    )


def _is_traced() -> bool:
    """By somebody who cannot follow the unpacking of bytes, and so gets floats as a constant."""
    return in_onnx_export() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def _refuse_writes(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    """For a call of torch's function of that name, such as `mul_` or `mul_.Tensor`."""
    if name == "__dlpack__":
        refuse("lend out its weight's memory: weight.dequantize() gives floats")
    targets = [kwargs.get("out")]
    if writes(name.partition(".")[0]) or kwargs.get("inplace"):
        targets.append((*args, *kwargs.values())[0])
    if kwargs.get("max_norm") is not None:  # Of a lookup, which shortens the rows that it reads.
        targets.append(args)
    map_instances(Frozen, lambda _: refuse("have its weight changed"), targets)


class Frozen(Tensor):
    """Floats that stand for an int8 weight, or for a view of one. A write would be lost on them."""

    _floats: Tensor

    def dequantize(self) -> Tensor:
        return self._floats

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        is_property = name in ("__get__", "__set__") and attribute not in _VIEWS
        if name in _METADATA or is_property or getattr(func, "namespace", "") == "export":
            if name == "__set__" and attribute == "requires_grad" and args[1]:
                refuse("give its weight a gradient")
            with as_plain_tensors():
                return func(*args, **kwargs)
        _refuse_writes(name, args, kwargs)
        made: list[Tensor] = []

        def floats(weight: Frozen) -> Tensor:
            made.append(weight.dequantize())
            return made[-1]

        def frozen_if_view(y: Tensor) -> Tensor:
            if type(y) is not Tensor or y.layout is not torch.strided:
                return y
            if not any(y.untyped_storage() is x.untyped_storage() for x in made):
                return y
            view: Any = without_memory(Frozen, y.shape, y.dtype, y.device)
            view._floats = y
            return view  # type: ignore[no-any-return]

        args, kwargs = map_instances(Frozen, floats, (args, kwargs))
        result = func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            result.flags.writeable = False
        return map_instances(Tensor, frozen_if_view, result)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For calls from C++, and from code that has turned `__torch_function__` off."""
        name = func.overloadpacket.__name__
        if name in ("detach", "copy_") and isinstance(args[0], Int8Weight):
            return getattr(args[0], name)(*args[1:])
        _refuse_writes(name, args, kwargs or {})
        args, kwargs = map_instances(Frozen, lambda x: x.dequantize(), (args, kwargs or {}))
        return func(*args, **kwargs)


class Int8Weight(Frozen):
    """Products and lookups read its bytes. Any other function gets the floats they stand for.

    Attributes:
        packed: In the format of `backends.int8`.
        like: An empty tensor of the weight's dtype and device.
        sizes: The (outputs, inputs) of `packed`. They are the shape, unless it is `transposed`.
    """

    packed: Tensor
    like: Tensor
    sizes: tuple[int, int]
    transposed: bool

    def __new__(
        cls, packed: Tensor, like: Tensor, sizes: tuple[int, int], transposed: bool = False
    ) -> "Int8Weight":
        if like.dtype not in _DTYPES:
            refuse(f"compute in {like.dtype}")
        with torch.inference_mode(False):
            shape = sizes[::-1] if transposed else sizes
            weight: Any = without_memory(cls, shape, like.dtype, packed.device)
        vars(weight).update(packed=packed, like=like, sizes=sizes, transposed=transposed)
        return weight  # type: ignore[no-any-return]

    @staticmethod
    def restored(
        stored: Tensor, dtype: torch.dtype, sizes: tuple[int, int], transposed: bool = False
    ) -> "Int8Weight":
        """The Parameter for bytes of any release."""
        with torch.inference_mode(False):
            packed = upgraded(stored.detach().contiguous(), sizes)
            packed = packed.clone() if packed.is_inference() else packed
            return Int8Weight(packed, packed.new_empty(0, dtype=dtype), sizes, transposed).frozen()

    def frozen(self) -> "Int8Weight":
        return nn.Parameter(self, requires_grad=False)  # type: ignore[return-value]

    def dequantize(self) -> Tensor:
        """The floats that it stands for, as a tensor of their own."""
        (rows, width), dtype = self.sizes, self.dtype

        def floats(packed: Tensor) -> Tensor:
            pieces = torch.arange(rows, device=packed.device).split(_ENTRIES_AT_ONCE // width + 1)
            matrix = torch.cat([unpack(packed, x, width).to(dtype) for x in pieces])
            return (matrix.t() if self.transposed else matrix).contiguous()

        return as_constant(floats, vars(self)["packed"]) if _is_traced() else floats(self.packed)

    def detach(self) -> "Int8Weight":
        return Int8Weight(self.packed, self.like, self.sizes, self.transposed)

    def t(self) -> "Int8Weight":
        return Int8Weight(self.packed, self.like, self.sizes, not self.transposed)

    def requires_grad_(self, requires_grad: bool = True) -> "Int8Weight":
        self.requires_grad = requires_grad
        return self

    def copy_(self, source: Tensor, non_blocking: bool = False) -> "Int8Weight":
        """Floats are rounded again. This is how adapters are merged."""
        if self._has_form_of(source):
            self.packed.copy_(source.packed)  # type: ignore[attr-defined]
            return self
        source = source.dequantize() if isinstance(source, Frozen) else source.detach()
        source = source.to(self.packed.device).expand(self.shape)
        if not self.packed.is_meta and not torch.equal(source, self.dequantize()):
            if not source.isfinite().all():
                refuse("hold a weight that is not finite")
            self.packed.copy_(pack((source.t() if self.transposed else source).float()))
        return self

    def _update(self, change: Callable[[Tensor], Tensor]) -> "Int8Weight":
        exact = Int8Weight(self.packed, self.like.float(), self.sizes, self.transposed)
        exact.copy_(change(exact.dequantize()))
        return self

    def add_(self, other: Any, *, alpha: Any = 1) -> "Int8Weight":
        return self._update(lambda x: x.add_(other, alpha=alpha))

    def sub_(self, other: Any, *, alpha: Any = 1) -> "Int8Weight":
        return self.add_(other, alpha=-alpha)

    def mul_(self, other: Any) -> "Int8Weight":
        if not (isinstance(other, (int, float)) and 0 < other < math.inf):
            return self._update(lambda x: x.mul_(other))
        rescale(self.packed, other)  # RWKV does this at each change between training and inference.
        return self

    def div_(self, other: Any, **options: Any) -> "Int8Weight":
        if isinstance(other, (int, float)) and other and not options:
            return self.mul_(1 / other)
        return self._update(lambda x: x.div_(other, **options))

    __iadd__, __isub__, __imul__, __itruediv__ = add_, sub_, mul_, div_

    def _has_form_of(self, other: Tensor) -> bool:
        form = self.sizes, self.transposed
        return isinstance(other, Int8Weight) and (other.sizes, other.transposed) == form

    def _assign(self, other: Any) -> None:
        """`self.data = other`."""
        if other.shape != self.shape:
            refuse("be resized")
        if not self._has_form_of(other):
            rounded = Int8Weight(self.packed.clone(), other.new_empty(0), *self._form())
            other = rounded.copy_(other)
        with as_plain_tensors():
            self.data = other
        self.packed, self.like = other.packed, other.like

    def _form(self) -> tuple[tuple[int, int], bool]:
        return self.sizes, self.transposed

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Int8Weight":
        """With the dtype and device that `convert` gives to floats. The bytes stay as they are."""
        like, packed = convert(self.like), self.packed
        if like.device != packed.device:
            move = torch.empty_like if packed.is_meta else Tensor.to
            packed = move(packed, device=like.device)
        return Int8Weight(
            packed.share_memory_() if like.is_shared() else packed, like, *self._form()
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name += getattr(func.__self__, "__name__", "")
        if (shortcut := _SHORTCUTS.get(name)) is not None:
            result = shortcut(func, *args, **kwargs or {})
            if result is not NotImplemented:
                return result
        return super().__torch_function__(func, types, args, kwargs)

    # The protocols of compilers, of copies and of pickles.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["packed", "like"], self._form()

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], form: Any, *_: Any) -> "Int8Weight":
        return Int8Weight(parts["packed"], parts["like"], *form)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Int8Weight":
        with torch.inference_mode(False):
            copy = Int8Weight(*deepcopy((self.packed, self.like), memo), *self._form())
        return copy.frozen() if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Int8Weight.restored, (self.packed, self.like.dtype, *self._form())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight({tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"


def _check_call(weight: Any, x: Any) -> None:
    if isinstance(x, Proxy):
        refuse("be traced by torch.fx, though torch.export takes it")
    if not isinstance(weight, Int8Weight):
        refuse("run with another weight: give functional_call its own, from named_parameters()")


def project(
    weight: Any, x: Tensor, bias: Tensor | None, sizes: tuple[int, int], activation: str = "none"
) -> Tensor:
    """activation(x Wᵀ + bias), for the W (outputs, inputs) that `weight` has packed."""
    _check_call(weight, x)
    if hasattr(x, "by_rows"):  # Its padding is being skipped.
        return x.by_rows(lambda rows: project(weight, rows, bias, sizes, activation), weight, bias)  # type: ignore[no-any-return]
    if x.is_nested:  # As torch's TransformerEncoder passes it.
        parts = x.unbind()
        y = project(weight, torch.cat(parts), bias, sizes, activation)
        return torch.nested.as_nested_tensor(list(y.split(list(map(len, parts)))), layout=x.layout)
    if in_onnx_export():  # ONNX has no such product, so it gets the floats.
        matrix = weight.dequantize()
        y = nn.functional.linear(x, matrix.t() if weight.transposed else matrix, bias)
        return activate(y, activation)
    return int8.linear(x, weight.packed, bias, sizes, activation)


def look_up(weight: Any, tokens: Tensor, sizes: tuple[int, int]) -> Tensor:
    """Rows of that W, for a user's tokens."""
    _check_call(weight, tokens)
    if tokens.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"The indices are {tokens.dtype}, but must be int32 or int64.")
    if hasattr(tokens, "by_rows"):
        return tokens.by_rows(lambda x: look_up(weight, x, sizes))  # type: ignore[no-any-return]
    if _is_traced():
        return nn.functional.embedding(tokens, weight.dequantize())
    problem = f"An index is outside the embedding, which has {sizes[0]} rows."
    require(((tokens >= 0) & (tokens < sizes[0])).all(), problem, IndexError)
    return int8.lookup(tokens.long(), weight.packed, sizes, weight.like)


def _is_packed(weight: Any, transposed: bool, *others: Any) -> bool:
    is_alone = not any(isinstance(x, Frozen) for x in others)
    return isinstance(weight, Int8Weight) and weight.transposed == transposed and is_alone


def _linear(_: Any, input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    fits = _is_packed(weight, False, input, bias) and (
        bias is None or bias.shape == weight.shape[:1]
    )
    return project(weight, input, bias, weight.sizes) if fits else NotImplemented


def _matmul(_: Any, input: Tensor, other: Any, **options: Any) -> Any:
    fits = _is_packed(other, True, input) and not options
    return project(other, input, None, other.sizes) if fits else NotImplemented


def _embedding(_: Any, input: Tensor, weight: Any, **options: Any) -> Any:
    fits = _is_packed(weight, False) and options.get("max_norm") is None
    return look_up(weight, input, weight.sizes) if fits else NotImplemented


def _transpose(_: Any, input: Any, dim0: int = 0, dim1: int = 1) -> Any:
    return input.t() if (dim0, dim1) in ((0, 1), (1, 0), (-1, -2), (-2, -1)) else NotImplemented


def _convert(func: Any, weight: Any, *args: Any, **options: Any) -> Any:
    """`to` and its kin. As with floats, the result is the weight itself or a copy."""
    args = map_instances(Int8Weight, lambda x: x.like, args)
    if not isinstance(weight, Int8Weight):
        return func(weight, *args, **options)
    like = func(weight.like, *args, **options)
    if like is weight.like or isinstance(like, str):
        return like if isinstance(like, str) else weight
    if like.dtype not in _DTYPES:
        return NotImplemented
    return Int8Weight(weight.packed.to(like.device, copy=True), like, *weight._form())


def _ask(part: str) -> Callable[..., Any]:
    return lambda func, weight, *args, **options: func(getattr(weight, part), *args, **options)


_CONVERSIONS = "to type type_as float double half bfloat16 cpu cuda contiguous"
#: By the name of torch's function, which each gets first. NotImplemented leaves it to the floats.
_SHORTCUTS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "embedding": _embedding,
    "matmul": _matmul,
    "__matmul__": _matmul,
    "__get__data": lambda _, weight: weight.detach(),
    "__set__data": lambda _, x, y: x._assign(y) if isinstance(x, Int8Weight) else NotImplemented,
    "module_load": lambda _, x, other, assign=False: (other if assign else x.copy_(other)).detach(),
    "dequantize": lambda _, weight: weight.dequantize(),
    **dict.fromkeys(("t", "transpose", "__get__T", "__get__mT"), _transpose),
    **dict.fromkeys(_CONVERSIONS.split(), _convert),
    **dict.fromkeys(("new_empty", "new_zeros", "new_ones", "new_full"), _ask("like")),
    # Tools tell ties and count memory by these.
    **dict.fromkeys(("data_ptr", "is_shared"), _ask("packed")),
    **dict.fromkeys(("element_size", "__get__itemsize", "__get__nbytes"), _ask("packed")),
}
