"""Compiles the kernels for real GPUs, with the very arguments that calls would launch them with."""

import re
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import oracles
import pytest
import torch
from triton_backend.cases import scan_arguments, scan_function

from fast_transformers.backends import triton as backend
from fast_transformers.functional import softmax_attention

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compiler")]
architectures = pytest.mark.parametrize("architecture", [80, 90])
SHARED_MEMORY = 99 * 1024  # The least that a block gets on any GPU since sm_80.


@contextmanager
def compiling(architecture):
    """Turns launches into compilations, and gives a list of the compiled kernels."""
    import triton
    from triton.backends.compiler import GPUTarget

    compiled = []
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps a target for each device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )

    def compile_only(kernel, grid):
        return lambda **arguments: compiled.append(kernel.warmup(grid=grid, **arguments))

    triton.runtime.driver.set_active(driver)
    with (
        patch.object(triton.JITFunction, "__getitem__", compile_only),
        patch.object(backend, "_unavailable_on", return_value=None),
    ):
        yield compiled


def check(architecture, function, arguments, names):
    with compiling(architecture) as compiled:
        oracles.evaluate(function, arguments)
    assert {kernel.name for kernel in compiled} == names
    for kernel in compiled:
        assert kernel.metadata.shared <= SHARED_MEMORY, (kernel.name, kernel.metadata.shared)
        assert re.search(rf"\.target sm_{architecture}a?\b", kernel.asm["ptx"])
        if kernel.name not in ("_row_dots", "_step"):
            assert ("mma." in kernel.asm["ptx"]) == (arguments["q"].dtype != torch.float32), (
                f"{kernel.name} must use tensor cores just for 16-bit inputs"
            )


@architectures
@pytest.mark.parametrize(
    ("dtype", "width", "extras"),
    [(torch.bfloat16, 128, False), (torch.float16, 256, True), (torch.float32, 256, False)],
)
def test_softmax(architecture, dtype, width, extras):
    arguments = oracles.random_qkv(1, 32, 32, 4, 2, width, width, dtype)
    if extras:
        arguments |= {"key_mask": torch.rand(1, 32) < 0.5, "cu_seqlens": torch.tensor([0, 9, 32])}
    function = partial(softmax_attention, window=(9, 3), dropout=0.1 * extras)
    check(
        architecture,
        function,
        arguments,
        {"attend", "_row_dots", "query_gradients", "key_gradients"},
    )


@architectures
@pytest.mark.parametrize(
    ("rule", "dtype", "width", "length"),
    [
        ("global", torch.float32, 5, 32),
        ("causal", torch.bfloat16, 128, 32),
        ("gated", torch.bfloat16, 256, 1),
        ("decayed delta", torch.bfloat16, 256, 32),
        ("decayed delta", torch.float16, 256, 1),
    ],
)
def test_scan(architecture, rule, dtype, width, length):
    options = {}
    if "delta" in rule and length > 1:
        options = {"key_mask": torch.rand(1, 32) < 0.5, "cu_seqlens": torch.tensor([0, 9, 32])}
    arguments = scan_arguments(rule, (1, length, length, 2, 1, width, width), dtype, **options)
    names = {"walk", "read", "gradients", "_row_dots"}
    names |= ({"couple"} if "delta" in rule else set()) | ({"_step"} if length == 1 else set())
    check(architecture, scan_function(arguments), arguments, names)
