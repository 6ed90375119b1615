"""Runs a call on each set of kernels, with fresh buffers that betray any stray or missing write."""

from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import torch

from fast_transformers import use_backend
from fast_transformers._support import memory as pool
from fast_transformers.backends.native import _library

BUILDS = _library.supported_builds()
KERNELS = ("portable", *BUILDS)
GUARD_BYTES = 512
# Bytes of all ones are NaN in every float dtype, and those of the guard are no plausible result.
UNWRITTEN, GUARD = 0xFF, 0xA5

_build = cache(_library.Build)


@contextmanager
def running_on(kernels, threads=None):
    """Forces "portable" or one instruction set, and a thread count."""
    with ExitStack() as stack:
        if threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if kernels != "portable":
            stack.enter_context(patch.object(_library, "active", lambda: _build(kernels)))
        stack.enter_context(use_backend("portable" if kernels == "portable" else "native"))
        yield


@contextmanager
def spying(see):
    """Calls `see(kernel, fields)` before each kernel that Python runs."""
    run = _library.Build.run

    def spy(build, kernel, /, **fields):
        see(kernel, fields)
        run(build, kernel, **fields)

    with patch.object(_library.Build, "run", spy):
        yield


def _storage_bytes(x):
    return torch.tensor([], dtype=torch.uint8).set_(x.untyped_storage())


@contextmanager
def guarded():
    """Fresh tensors start as NaN between guard regions, and a kernel may write nowhere else.

    Yields the names of the kernels that ran. An output that was allocated in some other way
    counts as a changed input, so no buffer can escape the guards unnoticed.
    """
    fresh, ran, run = {}, [], _library.Build.run

    def fenced(allocate, filling):
        def allocate_between_guards(*arguments, **options):
            x = allocate(*arguments, **options)
            memory = torch.full((x.nbytes + 2 * GUARD_BYTES,), GUARD, dtype=torch.uint8)
            memory[GUARD_BYTES:-GUARD_BYTES] = filling
            fresh[memory.data_ptr()] = memory
            return x.set_(memory.untyped_storage(), GUARD_BYTES // x.itemsize, x.shape, x.stride())

        return allocate_between_guards

    def run_and_inspect(build, kernel, /, **fields):
        memories = [_storage_bytes(x) for x in fields.values() if torch.is_tensor(x)]
        inputs = [(x, x.clone()) for x in memories if x.data_ptr() not in fresh]
        run(build, kernel, **fields)
        ran.append(kernel)
        assert all(torch.equal(*pair) for pair in inputs), f"{kernel} wrote to an input"
        for memory in fresh.values():
            guards = torch.cat([memory[:GUARD_BYTES], memory[-GUARD_BYTES:]])
            assert (guards == GUARD).all(), f"{kernel} wrote outside an output"

    with (
        patch.object(pool, "SMALLEST", 1 << 62),
        patch.object(torch, "empty", fenced(torch.empty, UNWRITTEN)),
        patch.object(torch.Tensor, "new_empty", fenced(torch.Tensor.new_empty, UNWRITTEN)),
        patch.object(torch.Tensor, "new_zeros", fenced(torch.Tensor.new_zeros, 0)),
        patch.object(_library.Build, "run", run_and_inspect),
    ):
        yield ran
