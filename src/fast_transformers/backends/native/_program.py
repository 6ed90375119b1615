"""A list of kernel calls that csrc/core/replay.cpp runs again and again, on other tensors."""

import ctypes
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..._support.torch_internals.tracing import profiled
from . import _library

#: A word of a field, the constant that it is set to, and which value, if any, a run adds to that.
Patch = tuple[str, int, int, int | None]
#: The words of a tensor field. Sizes and strides have one for each axis.
ADDRESS, SIZES, STRIDES = 0, 2, 6
#: The value that is the address of the scratch memory. Its entry in a run's values is not read.
SCRATCH = 0


def run_kernel(kernel: str, fields: Mapping[str, Any]) -> None:
    _library.active().run(kernel, **fields)


class Program:
    """`calls` holds each kernel's name, its fields as they were once, and how they change."""

    def __init__(
        self, calls: Sequence[tuple[str, Mapping[str, Any], Sequence[Patch]]], scratch_bytes: int
    ) -> None:
        self._build, self._threads = _library.active(), torch.get_num_threads()
        words, patched = array("q"), array("q")
        for kernel, fields, patches in calls:
            layout = self._build.layout(kernel)
            fields = {**fields, "threads": self._threads}
            packed, offsets = layout.pack(fields), layout.offsets(fields)
            entry = ctypes.cast(getattr(self._build._library, f"ft_{kernel}"), ctypes.c_void_p)
            words.extend([entry.value or 0, len(packed) // words.itemsize])
            start = len(words)
            words.frombytes(packed)
            for name, word, constant, value in patches:
                place = start + offsets[name] // words.itemsize + word
                words[place] = constant
                patched.extend(() if value is None else (place, value))
        self._arrays = words, patched  # The fields point into them.
        calls_at, patches_at = words.buffer_info()[0], patched.buffer_info()[0]
        self._fields = {"calls": calls_at, "words": len(words), "scratch_bytes": scratch_bytes}
        self._fields |= {"patches": patches_at, "patch_words": len(patched)}

    def is_current(self) -> bool:
        """Whether the kernels and the number of threads are still those that it was made for."""
        return self._build is _library.active() and self._threads == torch.get_num_threads()

    @profiled
    def replay(self, values: list[int]) -> None:
        given = array("q", values)
        self._build.run("replay", values=given.buffer_info()[0], **self._fields)
