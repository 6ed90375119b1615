"""Giving the memory of weights that are gone back to the system."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .snapshot import held_by, within
from .torch_internals.tensors import is_strided, stored_in

_PAGE_OUT = 21  # Linux's MADV_PAGEOUT. It changes no content: a page is read again if needed.


def is_borrowed(x: Tensor) -> bool:
    """Whether its memory is not torch's own, as that of a mapped file is not."""
    return is_strided(x) and not x.untyped_storage().resizable() and not x.is_shared()


def own_memory(model: nn.Module) -> None:
    """Copies its borrowed tensors. A single one would keep a whole file mapped."""
    held = within(x for module in model.modules() for x in held_by(module).values())
    tensors = [*model.parameters(), *model.buffers(), *(x for x in held if isinstance(x, Tensor))]
    copies: dict[Any, Tensor] = {}  # Two objects may be tied by their memory alone.
    for x in filter(is_borrowed, chain.from_iterable(map(stored_in, tensors))):
        place = x.data_ptr(), x.dtype, x.shape, x.stride()
        with torch.inference_mode(x.is_inference()):
            x.data = copies[place] = copies[place] if place in copies else x.detach().clone()


def give_back(mapped: Iterable[tuple[int, int]]) -> None:
    """Frees what malloc keeps for later, and the pages of these (address, size) of a file."""
    if sys.platform == "linux":
        library = ctypes.CDLL(None)
        for address, size in mapped:
            start = address - address % mmap.PAGESIZE
            library.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _PAGE_OUT)
        if hasattr(library, "malloc_trim"):  # It is glibc's.
            library.malloc_trim(0)
