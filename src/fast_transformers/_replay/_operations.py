"""torch's operations in a step, as calls of the kernel in csrc/dense/elementwise.cpp."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._support.torch_functions import QUESTIONS, names

#: Given a new view and the tensor that it is of (None for a constant), returns that view.
Like = Callable[[Tensor, Tensor | None], Tensor]


#: These read no values. `__get__` is any property.
METADATA = QUESTIONS | names("__get__ data_ptr element_size _is_zerotensor")
VIEWS = names(
    """__get__ __getitem__ view view_as unflatten squeeze unsqueeze transpose permute t expand
    narrow select split split_with_sizes chunk unbind detach"""
)
#: These give a view where they can.
COPIES = names("reshape flatten contiguous clone to float type_as")

_FLOATS = torch.float32, torch.bfloat16, torch.float16
_UNARY = {name: name for name in names("exp log sqrt tanh sigmoid softplus silu")}
_UNARY["log_sigmoid"] = "logsigm"
_BINARY = {"add": "add", "sub": "sub", "mul": "mul", "div": "div", "truediv": "div"}
_REVERSED = {"radd": "add", "rsub": "sub", "rmul": "mul", "rdiv": "div", "rtruediv": "div"}
_WITH_CONSTANT = {"neg": ("mul", -1), "relu": ("maximum", 0)}


class Unrecordable(Exception):
    """The step does something that no list of kernel calls can repeat."""


def as_kernel_calls(
    name: str, args: Any, kwargs: dict[str, Any], result: Tensor, like: Like
) -> Iterator[dict[str, Any]]:
    """The fields of the calls that fill `result`."""
    if not result.is_contiguous():
        raise Unrecordable
    for operation, operands, target in _parts(name.strip("_"), args, kwargs, result, like):
        if not target.numel():
            continue
        wide = check_dtypes(operation, operands, target.dtype)
        tensors = [
            x if isinstance(x, Tensor) else like(torch.tensor(x, dtype=wide, device="cpu"), None)
            for x in operands
        ]
        y, a, *b = _as_4d(target, tensors, like)
        yield {"operation": operation, "a": a, "b": b[0] if b else None, "y": y}


def _parts(
    name: str, args: Any, kwargs: dict[str, Any], y: Tensor, like: Like
) -> Iterator[tuple[str, Any, Tensor]]:
    options = {key: value for key, value in kwargs.items() if value is not False}
    if name in COPIES:
        yield "copy", args[:1], like(y.view(args[0].shape), y)
    elif name == "cat":
        axis = args[1] if len(args) > 1 else options.get("dim", 0)
        for x, part in zip(args[0], y.split([x.shape[axis] for x in args[0]], axis), strict=True):
            yield "copy", [x], like(part, y)
    elif (
        name == "repeat_interleave" and len(args) == 2 and type(args[1]) is int and "dim" in options
    ):
        x, axis = args[0], options["dim"] % y.dim()
        yield "copy", [like(x.unsqueeze(axis + 1), x)], like(y.unflatten(axis, (-1, args[1])), y)
    else:
        yield *arithmetic(name, args, kwargs), y


def arithmetic(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[str, Any]:
    """The kernel's operation and its operands, for a function of torch that works on each entry."""
    name, options = name.strip("_"), {key: x for key, x in kwargs.items() if x is not False}
    if name == "clamp" and len(args) == 1 and options.keys() in ({"min"}, {"max"}):
        ((bound, value),) = options.items()
        return "maximum" if bound == "min" else "minimum", [args[0], value]
    if options:
        raise Unrecordable(f"No kernel has {name} with {list(options)}.")
    if len(args) == 1 and name in _UNARY:
        return _UNARY[name], args
    if len(args) == 1 and name in _WITH_CONSTANT:
        return _WITH_CONSTANT[name][0], [args[0], _WITH_CONSTANT[name][1]]
    if len(args) == 2 and name in _BINARY:
        return _BINARY[name], args
    if len(args) == 2 and name in _REVERSED:
        return _REVERSED[name], args[::-1]
    raise Unrecordable(f"No kernel has {name}.")


def check_dtypes(operation: str, operands: Any, result: torch.dtype) -> torch.dtype:
    """Checks that the kernel takes them, and returns the dtype for an operand that is a number."""
    dtypes = (torch.int64,) if result == torch.int64 and operation == "add" else _FLOATS
    if any(x not in dtypes for x in [result, *(x.dtype for x in tensors_in(operands))]):
        raise Unrecordable(f"No kernel has {operation} for these dtypes.")
    return dtypes[0]


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for x in values:
        found += [x] if isinstance(x, Tensor) else tensors_in(x) if type(x) in (list, tuple) else []
    return found


def _as_4d(target: Tensor, operands: list[Tensor], like: Like) -> list[Tensor]:
    """All of them broadcast, with as few axes as can be, and the target's last one contiguous."""
    tensors = [target, *operands]
    strides = [x.expand(target.shape).stride() for x in tensors]
    axes = [(1, [1] * len(tensors))]  # Each one's size and strides, from the last.
    for size, *steps in reversed(list(zip(target.shape, *strides, strict=True))):
        inner, inner_steps = axes[-1]
        if size == 1:
            continue
        if len(axes) == inner == steps[0] == 1:
            axes = [(size, steps)]
        elif steps == [inner * step for step in inner_steps]:
            axes[-1] = size * inner, inner_steps
        else:
            axes.append((size, steps))
    if len(axes) > 4:
        raise Unrecordable
    sizes, all_steps = zip(
        *reversed(axes + (4 - len(axes)) * [(1, [0] * len(tensors))]), strict=True
    )
    each = zip(tensors, zip(*all_steps, strict=True), strict=True)
    return [like(x.as_strided(sizes, steps), x) for x, steps in each]
