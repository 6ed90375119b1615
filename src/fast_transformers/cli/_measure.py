"""The time and the peak memory of a call, on any device."""

import ctypes
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

Work = Callable[[], object]
CPU = torch.device("cpu")


def seconds(work: Work, device: torch.device = CPU, *, budget: float = 0.3) -> float:
    """The median time of as many calls as start within `budget` seconds. Warm `work` up first."""

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    times: list[float] = []
    while not times or sum(times) < budget:
        start = now()
        work()
        times.append(now() - start)
    return statistics.median(times)


def peak_bytes(work: Work, device: torch.device = CPU) -> int | None:
    """The most memory that one call adds to what was held before it, its result included.

    On a CPU that is resident memory, so it counts what C++ allocates behind torch's back. It is
    good to about 1 MiB, and misses buffers that an earlier call left cached. It is None where the
    system keeps no such count: only Linux and CUDA do. `work` is called once in any case.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        held = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - held
    if device.type != "cpu" or not _reset_resident_peak():
        work()
        return None
    before = _linux_sizes("self/status")
    result = work()  # Linux counts exactly what is still held, but only roughly what is freed.
    after = _linux_sizes("self/status")
    del result
    code_paged_in = after["RssFile"] - before["RssFile"]
    return max(after["VmHWM"] - before["VmRSS"] - code_paged_in, 0)


def _linux_sizes(name: str) -> dict[str, int]:
    """The sizes that the file /proc/`name` lists, in bytes."""
    listed = re.findall(rb"(\w+):\s+(\d+) kB", Path("/proc", name).read_bytes())
    return {key.decode(): int(size) * 1024 for key, size in listed}


def _reset_resident_peak() -> bool:
    try:
        with open("/proc/self/clear_refs", "w") as control:
            if memory := sys.modules.get("fast_transformers._support.memory"):  # Peers lack it.
                memory.release()
            # Freed pages that malloc keeps would be used again without showing in the count.
            ctypes.CDLL(None).malloc_trim(0)
            control.write("5")
    except (OSError, AttributeError):  # Not Linux, or not glibc.
        return False
    return True
