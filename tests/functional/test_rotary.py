"""The rotary kernel turns heads as the formula says."""

import pytest
import torch
from backends.native.harness import BUILDS, guarded, running_on

from fast_transformers.functional.rotary import rotate


def turned(x, positions, half):
    angles = positions[..., None, None] * 10_000.0 ** (-torch.arange(half).double() / half)
    first, second, rest = x.double().split([half, half, x.shape[-1] - 2 * half], -1)
    pairs = torch.complex(first, second) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([pairs.real, pairs.imag, rest], -1).to(x.dtype)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("width", "fraction"), [(2, 1.0), (70, 1.0), (72, 0.5)])
def test_the_kernel_matches_the_formula(build, dtype, width, fraction):
    q, k = (torch.randn(2, 3, heads, width).to(dtype) for heads in (4, 2))
    positions = torch.tensor([[0, 1, 2], [77, 10**6, 2**31]])
    with running_on(build), guarded() as ran:
        found = rotate(positions, q, k, fraction=fraction)
    assert ran == ["rotate"]
    expected = [turned(x, positions, int(width * fraction) // 2) for x in (q, k)]
    torch.testing.assert_close(list(found), expected)
