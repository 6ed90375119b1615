"""A pytest plugin that runs every native call in the Arm build, under qemu.

Python and torch stay on this machine. Each call's tensors travel to driver.cpp and back, so the
ordinary tests judge the Arm kernels against their float64 oracles.
"""

import ctypes
import re
import struct
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import Tensor

from fast_transformers.backends.native import Program, _library

BUILD = Path("build/aarch64").resolve()
LIBRARY = BUILD / "kernels_baseline.so"
CACHE_LINE = 64
# A replay holds addresses of this process, which cannot travel. Only replays use the other two.
NOT_EMULATED = {"replay", "append", "elementwise"}


class Emulator:
    def __init__(self):
        qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", BUILD / "driver", LIBRARY]
        self.process = subprocess.Popen(qemu, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.calls = Counter()

    def run(self, layout, given):
        kernel, given = layout.kernel, given | {"threads": torch.get_num_threads()}
        packed, pointer_fields, memory = bytearray(), bytearray(), bytearray()
        storages = {}  # Address here: offset in the memory, and size. Views share one copy.
        for name, pack in layout.packers.items():
            argument = given[name]
            fields = pack(argument)
            if isinstance(argument, Tensor) and argument.data_ptr():
                storage = argument.untyped_storage()
                address, size = storage.data_ptr(), storage.nbytes()
                if address not in storages:
                    storages[address] = len(memory), size
                    memory += ctypes.string_at(address, size) + bytes(-size % CACHE_LINE)
                offset = storages[address][0] + argument.data_ptr() - address
                fields = struct.pack("=Q", offset) + fields[8:]
                pointer_fields += struct.pack("=Q", len(packed) // 8)
            elif name == "turns" and given["cos"] is None:  # A bare address of doubles.
                fields, size = struct.pack("=Q", len(memory)), 8 * given["half"]
                memory += ctypes.string_at(argument, size) + bytes(-size % CACHE_LINE)
                pointer_fields += struct.pack("=Q", len(packed) // 8)
            packed += fields

        for part in (f"ft_{kernel}\0".encode(), packed, pointer_fields, memory):
            self.process.stdin.write(struct.pack("=Q", len(part)) + part)
        self.process.stdin.flush()
        status, memory = self.process.stdout.read(1), self.process.stdout.read(len(memory))
        assert status == b"\0", f"the Arm {kernel} kernel gave {status or 'no answer'}"
        for address, (offset, size) in storages.items():
            ctypes.memmove(address, memory[offset : offset + size], size)
        self.calls[kernel] += 1


def exported_kernels():
    symbols = subprocess.check_output(["aarch64-linux-gnu-nm", "-D", LIBRARY], text=True)
    return sorted(set(re.findall(r" T ft_(\w+)_fields", symbols)) - NOT_EMULATED)


emulator = Emulator()
_library.Build.run = lambda build, kernel, /, **given: emulator.run(build.layout(kernel), given)
_library.Build.has_byte_dots = True  # qemu's default processor has them.
Program.is_current = lambda program: False
_library.supported_builds = lambda: ("baseline",)


def pytest_collection_modifyitems(items):
    def is_portable(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return "portable" in (parameters.get("backend"), parameters.get("kernels"))

    items[:] = [item for item in items if not is_portable(item)]


def pytest_sessionfinish(session):
    emulator.process.communicate()
    if not all(emulator.calls[kernel] for kernel in exported_kernels()):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("calls on aarch64")
    for kernel in exported_kernels():
        terminalreporter.line(f"{kernel}: {emulator.calls[kernel] or 'FAILED: no test called it'}")
