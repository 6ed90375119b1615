"""Turns a lack of memory into an exception, where Linux would kill the process."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import torch

from ._measure import linux_sizes

_SHARE = 0.8  # Of the free memory. The rest is for the machine's other programs.
# On a CPU torch raises a plain RuntimeError.
_TOO_LARGE = re.compile("DefaultCPUAllocator|bad_alloc|size calculation overflowed")
# Control groups, which is how containers are limited: controller -> mount, limit, statistic of use.
_GROUPS = {
    "": ("", "memory.max", "anon"),
    "memory": ("memory", "memory.limit_in_bytes", "total_rss"),
}


@contextmanager
def within_memory(device: torch.device) -> Iterator[None]:
    """Raises MemoryError if the block asks for more than the device has free."""
    overcommits = sys.platform == "linux" and device.type == "cpu"
    try:
        with _capped(int(_SHARE * free_bytes())) if overcommits else nullcontext():
            yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or _TOO_LARGE.search(str(error)):
            raise MemoryError from error
        raise


def free_bytes() -> int:
    membership = Path("/proc/self/cgroup")
    groups = membership.read_text() if membership.exists() else ""
    rooms = room_in_groups(groups, Path("/sys/fs/cgroup"))
    return min([linux_sizes("meminfo")["MemAvailable"], *rooms])


def room_in_groups(membership: str, root: Path) -> Iterator[int]:
    """What is left under the limit of each group that holds this process, however far up."""
    for controller, path in re.findall(r"^\d+:(memory|):/(.*)", membership, re.MULTILINE):
        mount, limit, use = _GROUPS[controller]
        for group in Path(path), *Path(path).parents:
            folder = root / mount / group
            with suppress(OSError, ValueError, KeyError):  # It is hidden, or its limit is "max".
                used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))[use]
                yield max(int((folder / limit).read_text()) - int(used), 0)


@contextmanager
def _capped(extra_bytes: int) -> Iterator[None]:
    import resource  # Windows has no such module.

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    cap = linux_sizes("self/status")["VmData"] + extra_bytes
    if limits[0] == resource.RLIM_INFINITY or cap < limits[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
