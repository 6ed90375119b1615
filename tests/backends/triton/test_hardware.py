"""What a GPU does and the interpreter hides: bfloat16, TF32, far offsets, devices and streams."""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import numpy as np
import oracles
import pytest
import torch
from backends.triton.cases import assert_matches, check_scan, moved, scan_arguments, swept

from fast_transformers.backends import triton as backend
from fast_transformers.functional import linear_attention, softmax_attention

OPERATORS = {
    "softmax": partial(softmax_attention, window=(9, 0)),
    "scan": partial(linear_attention, causal=True),
}


def bfloat16_on(device):
    """The interpreter multiplies the raw bits of bfloat16. This gives it the right arithmetic."""
    stack = ExitStack()
    if device != "cpu":
        return stack
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    cast, dot = interpreter_builder.cast_impl, interpreter_builder.create_dot

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(x, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(widened(x), dtype)
        return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    for patcher in (
        patch.object(interpreter_builder, "cast_impl", rounding_cast),
        patch.object(
            interpreter_builder,
            "create_dot",
            lambda a, b, *rest: dot(widened(a), widened(b), *rest),
        ),
        patch.object(backend, "refusal", return_value=None),
    ):
        stack.enter_context(patcher)
    return stack


@pytest.mark.parametrize(
    "rule", swept(["global", "causal", "gated", "decayed delta", "gated delta"], "decayed delta")
)
def test_bfloat16_scan(device, rule):
    with bfloat16_on(device):
        check_scan(device, scan_arguments(rule, (1, 70, 70, 1, 1, 64, 48), torch.bfloat16))


def test_bfloat16_softmax(device):
    inputs = oracles.random_qkv(1, 70, 70, 1, 1, 128, 128, torch.bfloat16)
    with bfloat16_on(device):
        assert_matches(device, softmax_attention, oracles.softmax_attention, **inputs, causal=True)


@pytest.mark.parametrize("name", OPERATORS)
def test_float32_follows_the_tf32_setting(device, name):
    inputs = moved(oracles.random_qkv(1, 20, 20, 1, 1, 16, 16), device)
    exact = OPERATORS[name](**inputs)
    torch.set_float32_matmul_precision("high")
    try:
        rough = OPERATORS[name](**inputs)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 1e-5 < (rough - exact).abs().max() < 1e-2


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("name", OPERATORS)
def test_offsets_beyond_32_bits(device, name, axis):
    """Each stride fits 32 bits, but twice the stride does not. Few pages are ever touched."""
    shape, strides = [1, 2, 1, 16], [32, 16, 32, 1]
    shape[axis], strides[axis] = 3, 2**30 + 64
    storage = torch.UntypedStorage(2 * (2**31 + 256), device=device)
    far = torch.empty(0, dtype=torch.float16, device=device).set_(storage, 0, shape, strides)
    near = torch.randn(shape, dtype=torch.float16, device=device)
    far.copy_(near)
    torch.testing.assert_close(OPERATORS[name](far, far, far), OPERATORS[name](near, near, near))
