"""Finds the compiled kernels, picks an instruction set, and passes arguments across."""

import ctypes
import os
import struct
import sys
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

Argument = Tensor | int | float | None

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
DTYPES = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3, torch.bool: 4, torch.int64: 5}

# `Tensor` in csrc/tensor.h: a pointer, a dtype, four sizes and four strides. By number of axes.
_PACK_TENSOR = [struct.Struct("=Qq" + 2 * f"{n}q{8 * (4 - n)}x").pack for n in range(5)]
_ABSENT = _PACK_TENSOR[0](0, 0)
_pack_int, _pack_float = struct.Struct("=q").pack, struct.Struct("=d").pack
_LARGEST_SIZE = 1 << 60  # Of an expanded axis. The kernels add sizes and round them up in 64 bits.
_OUT_OF_MEMORY = 1
_WITH_BFLOAT16 = 3


class Unavailable(Exception):
    """The kernels cannot run here. The message gives the cause and the cure."""


def _pack(x: Argument) -> bytes:
    if x is None:
        return _ABSENT
    if isinstance(x, (int, float)):
        return _pack_int(x) if isinstance(x, int) else _pack_float(x)
    pointer, shape, strides = x.data_ptr(), x.shape, x.stride()
    if not pointer and x.numel():
        raise RuntimeError(f"A tensor of shape {tuple(shape)} has no memory behind it.")
    if shape and max(shape) > _LARGEST_SIZE:
        raise MemoryError(f"No kernel can allocate working memory for the shape {tuple(shape)}.")
    return _PACK_TENSOR[len(strides)](pointer, DTYPES[x.dtype], *shape, *strides)


def _load(instruction_set: str) -> ctypes.CDLL:
    # An editable install keeps the package's built files in a second folder.
    for folder in sys.modules[__name__.rpartition(".")[0]].__path__:
        if (path := Path(folder, f"kernels_{instruction_set}.so")).exists():
            try:
                return ctypes.CDLL(str(path))
            except OSError as error:
                raise Unavailable(f"{error}; reinstall the package on this machine") from error
    raise Unavailable(
        "the package was installed without a working C++17 compiler; "
        "install GCC or Clang, then reinstall it with pip's --no-cache-dir"
    )


def _instruction_level() -> int:
    """See csrc/cpu.cpp."""
    return int(_load("baseline").ft_instruction_level())


class Build:
    """The kernels for one instruction set. ctypes releases the GIL while they run."""

    def __init__(self, instruction_set: str) -> None:
        self.name = instruction_set
        self._library = _load(instruction_set)
        self.has_pair_dots = instruction_set == "avx512" and _instruction_level() >= _WITH_BFLOAT16

    def run(self, kernel: str, *arguments: Argument) -> None:
        packed = b"".join(map(_pack, arguments))
        status = getattr(self._library, "ft_" + kernel)(packed, len(packed))
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"The native {kernel} kernel could not allocate its working memory.")
        if status:
            raise RuntimeError("The native kernels are of another version. Reinstall the package.")


def supported_builds() -> tuple[str, ...]:
    """The instruction sets that this processor has, narrowest first."""
    return INSTRUCTION_SETS[: _instruction_level() + 1]


@cache
def active() -> Build:
    """The widest build that the processor and FAST_TRANSFORMERS_ISA allow."""
    cap = os.environ.get("FAST_TRANSFORMERS_ISA") or INSTRUCTION_SETS[-1]
    if cap not in INSTRUCTION_SETS:
        raise ValueError(
            f"FAST_TRANSFORMERS_ISA is {cap!r}, but must be one of {', '.join(INSTRUCTION_SETS)}."
        )
    return Build(supported_builds()[: INSTRUCTION_SETS.index(cap) + 1][-1])
