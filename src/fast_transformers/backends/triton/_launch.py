# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Launching a kernel, and the choice of its tiles."""

from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl

_SMALLEST_TILE = 16  # of tl.dot
_MOST_PROGRAMS = 2**31 - 1


def launch(kernel: Any, device: torch.device, programs: int, **arguments: Any) -> None:
    """Runs on the current stream of `device`. Grids have one axis: the others end at 65535."""
    if programs > _MOST_PROGRAMS:
        raise RuntimeError(f"This call needs {programs} blocks, more than a GPU can launch.")
    if programs:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            kernel[(programs,)](**arguments)


@triton.jit
def program():
    return tl.program_id(0).to(tl.int64)


@triton.jit
def split(index, count):
    """divmod, to take a program's number apart."""
    return index // count, index % count


def tile_for(width: int, most: int = 256) -> int:
    """The smallest tile that covers `width`, or else `most`."""
    return max(_SMALLEST_TILE, min(1 << (width - 1).bit_length(), most))


def tiles(width: int, tile: int) -> int:
    return -(-width // tile)


def processors(device: torch.device) -> int:
    """How many programs it takes to occupy the device."""
    if device.type != "cuda":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
