"""Finds the compiled kernels, picks an instruction set, and calls them."""

import ctypes
import os
import re
import sys
import threading
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from ..._support.torch_internals.modes import pass_recorder
from ._arguments import Layout

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_OUT_OF_MEMORY = 1
_WITH_BFLOAT16 = 3
_STALE = "The native kernels are of another version. Reinstall the package."


class _Launches(threading.local):
    count = 0


#: How many kernels this thread has run.
launches = _Launches()


class Unavailable(Exception):
    """The kernels cannot run here. The message gives the cause and the cure."""


def _first_error(log: str) -> str:
    """The line of a failed build's output that says why, or else its last lines."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = (line for line in lines if re.search(r"\berror( \w+)?:", line, re.IGNORECASE))
    return next(errors, " / ".join(lines[-2:]))


def _load(instruction_set: str) -> ctypes.CDLL:
    # An editable install keeps the package's built files in a second folder.
    for folder in sys.modules[__name__.rpartition(".")[0]].__path__:
        if (path := Path(folder, f"kernels_{instruction_set}.so")).exists():
            try:
                return ctypes.CDLL(str(path))
            except OSError as error:
                raise Unavailable(f"{error}; reinstall the package on this machine") from error
        if (log := Path(folder, "failed_build.log")).exists():  # See cmake/try_build.cmake.
            raise Unavailable(
                f"its kernels failed to compile: {_first_error(log.read_text(errors='replace'))} "
                f"(the rest is in {log}); fix that, then reinstall it with pip's --no-cache-dir"
            )
    raise Unavailable(
        "the package was installed without a working C++17 compiler; "
        "install GCC or Clang, then reinstall it with pip's --no-cache-dir"
    )


def _instruction_level() -> int:
    """See csrc/core/cpu.cpp."""
    return int(_load("baseline").ft_instruction_level())


@cache
def is_intel() -> bool:
    return bool(_load("baseline").ft_is_intel())


class Build:
    """The kernels for one instruction set. ctypes releases the GIL while they run."""

    def __init__(self, instruction_set: str) -> None:
        self.name = instruction_set
        self._library = _load(instruction_set)
        self.has_pair_dots = instruction_set == "avx512" and _instruction_level() >= _WITH_BFLOAT16
        self._layouts: dict[str, Layout] = {}

    @cached_property
    def has_byte_dots(self) -> bool:
        """Whether VNNI, or Arm's dot product, may be used."""
        return bool(self._library.ft_has_byte_dots())

    @cached_property
    def has_matrix_unit(self) -> bool:
        """Whether AMX may be used. Asking enlarges the process's signal frames, so it is lazy."""
        return self.has_pair_dots and bool(self._library.ft_request_matrix_unit())

    def layout(self, kernel: str) -> Layout:
        if kernel not in self._layouts:
            try:
                describe = getattr(self._library, f"ft_{kernel}_fields")
            except AttributeError:
                raise RuntimeError(_STALE) from None
            describe.restype = ctypes.c_char_p
            self._layouts[kernel] = Layout(kernel, describe().decode())
        return self._layouts[kernel]

    def run(self, kernel: str, /, **fields: Any) -> None:
        """Calls a kernel with every field of its struct but `threads`, which is torch's count."""
        if recorder := pass_recorder():
            recorder.note_call(kernel, fields)
            return
        fields["threads"] = torch.get_num_threads()
        launches.count += 1
        packed = self.layout(kernel).pack(fields)
        status = getattr(self._library, "ft_" + kernel)(packed, len(packed))
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"The native {kernel} kernel could not allocate its working memory.")
        if status:
            raise RuntimeError(_STALE)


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
