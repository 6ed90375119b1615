# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Launching a kernel, with the fastest of its configurations."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.testing import do_bench

from ._rows import Rows

Grid = Callable[[Mapping[str, Any]], int]  # The number of programs, given a configuration's tiles.

_SMALLEST_TILE = 16  # of tl.dot
_MOST_PROGRAMS = 2**31 - 1
_BUSY = 2  # With fewer programs per processor than this, smaller tiles may win.
_time = partial(do_bench, warmup=2, rep=10)  # milliseconds
_fastest: dict[Hashable, triton.Config] = {}


def launch(
    kernel: Any,
    device: torch.device,
    grid: Grid,
    configs: tuple[triton.Config, ...],
    **arguments: Any,
) -> None:
    """Runs on the current stream of `device`. Grids have one axis: the others end at 65535.

    The first launch of its kind runs every configuration many times over. So a kernel must not
    read what it writes, and every configuration must write the same elements.
    """

    def programs(tiles: Mapping[str, Any]) -> tuple[int]:
        if (count := grid(tiles)) > _MOST_PROGRAMS:
            raise RuntimeError(f"This call needs {count} blocks, more than a GPU can launch.")
        return (count,)

    config = configs[0]
    if not (count := grid(config.kwargs)):
        return
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if len(configs) > 1 and tunes(device):
            busy = count >= _BUSY * processors(device)
            kind = kernel.__name__, device, busy, *map(_kind, arguments.values())
            if kind not in _fastest and not _capturing():
                tuner = triton.autotune(list(configs), key=[], do_bench=_time)(kernel)
                tuner[programs](**arguments)
                _fastest[kind] = tuner.best_config
            config = _fastest.get(kind, config)
        kernel[programs(config.kwargs)](**arguments, **config.all_kwargs())


def tunes(device: torch.device) -> bool:
    """Tiles set the order of sums, so a choice by timing may round otherwise in another process."""
    interpreting = triton.knobs.runtime.interpret
    return device.type == "cuda" and not (
        interpreting or torch.are_deterministic_algorithms_enabled()
    )


def _capturing() -> bool:
    """Timing waits for the device, which a CUDA graph cannot record."""
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def _kind(argument: Any) -> object:
    """What of an argument bears on the choice. Lengths do not, or each would be timed anew."""
    if isinstance(argument, Rows):
        return argument.data.dtype, argument.width.value
    return argument if isinstance(argument, (bool, str)) else type(argument)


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
