"""Packs a kernel's arguments by name, as its library declares them. See csrc/core/arguments.h."""

import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

DTYPES = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3, torch.bool: 4, torch.int64: 5}
DTYPES |= {torch.uint8: 6, torch.int8: 7, torch.int16: 8}

# `Tensor` in csrc/core/tensor.h: a pointer, a dtype, four sizes and four strides. By axes.
_PACK_TENSOR = [struct.Struct("=Qq" + 2 * f"{n}q{8 * (4 - n)}x").pack for n in range(5)]
_ABSENT = _PACK_TENSOR[0](0, 0)
_LARGEST_SIZE = 1 << 60  # Of an expanded axis. The kernels add sizes and round them up in 64 bits.


def pack_tensor(x: Tensor | None) -> bytes:
    if x is None:
        return _ABSENT
    pointer, shape, strides = x.data_ptr(), x.shape, x.stride()
    if not pointer and x.numel():
        raise RuntimeError(f"A tensor of shape {tuple(shape)} has no memory behind it.")
    if shape and max(shape) > _LARGEST_SIZE:
        raise MemoryError(f"No kernel can allocate working memory for the shape {tuple(shape)}.")
    return _PACK_TENSOR[len(strides)](pointer, DTYPES[x.dtype], *shape, *strides)


def _pack_word(word: str) -> bytes:
    return word.encode().ljust(8, b"\0")


_PACKERS: dict[str, Callable[[Any], bytes]] = {
    "Tensor": pack_tensor,
    "Index": struct.Struct("=q").pack,
    "double": struct.Struct("=d").pack,
}


class Layout:
    """The struct that a declaration such as "Tensor q, k; double scale;" describes."""

    def __init__(self, kernel: str, declaration: str) -> None:
        self.kernel = kernel
        self.packers: dict[str, Callable[[Any], bytes]] = {}
        for statement in declaration.split(";")[:-1]:
            kind, *names = statement.replace(",", " ").split()
            self.packers |= dict.fromkeys(names, _PACKERS.get(kind, _pack_word))

    def offsets(self, fields: Mapping[str, Any]) -> dict[str, int]:
        """Where each field starts, in bytes. A tensor starts with its address."""
        sizes = (len(pack(fields[name])) for name, pack in self.packers.items())
        return dict(zip(self.packers, accumulate(sizes, initial=0), strict=False))

    def pack(self, fields: Mapping[str, Any]) -> bytes:
        if (calls := _packed_calls.get()) is not None:
            calls.append((self, fields))
        if fields.keys() != self.packers.keys():
            raise RuntimeError(
                f"The native {self.kernel} kernel and its caller disagree on the arguments "
                f"{sorted(self.packers.keys() ^ fields.keys())}. Reinstall the package."
            )
        return b"".join([pack(fields[name]) for name, pack in self.packers.items()])


_Calls = list[tuple[Layout, Mapping[str, Any]]]
_packed_calls: ContextVar[_Calls | None] = ContextVar("packed_calls", default=None)


@contextmanager
def packed_calls() -> Iterator[_Calls]:
    """Collects the layout and the fields of each call that this thread packs meanwhile."""
    calls: _Calls = []
    token = _packed_calls.set(calls)
    try:
        yield calls
    finally:
        _packed_calls.reset(token)
