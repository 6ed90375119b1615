"""Any finite scale, and half-precision gradients under offsets."""

from functools import partial
from unittest.mock import patch

import oracles
import pytest
import torch
from backends.native import edges

from fast_transformers import _operators
from fast_transformers.functional import delta_attention, softmax, softmax_attention

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.mark.parametrize("scale", edges.SCALES)
def test_any_scale(kernels, scale):
    for length, dtype in (2, torch.float32), (70, torch.float32), (70, torch.bfloat16):
        edges.check_scale(scale, length, dtype)


@pytest.mark.parametrize("scale", [*edges.SCALES, 3e38, -1e300])
def test_any_scale_where_sdpa_might_serve(scale):
    edges.check_scale(scale, 24, torch.float32)
    q, k, v = torch.randn(3, 1, 24, 2, 8)
    want = edges.plain_causal(q.double(), k.double(), v.double(), scale)
    for dtype in torch.float32, torch.float64:
        got = softmax_attention(q.to(dtype), k.to(dtype), v.to(dtype), causal=True, scale=scale)
        torch.testing.assert_close(got, want.to(dtype))


@pytest.mark.parametrize("scale", [0.0, -0.5, 1e-30, 1e30])
def test_any_scale_in_the_delta_rule(kernels, scale):
    inputs = oracles.random_qkv(1, 40, 40, 1, 1, 8, 8) | {"beta": torch.rand(1, 40, 1)}
    functions = delta_attention, oracles.delta_attention
    pair = [partial(function, scale=scale, normalize_qk=True) for function in functions]
    edges.assert_near("cpu", *pair, inputs, 1e-4)


@pytest.mark.parametrize("scale", [torch.nan, torch.inf, -torch.inf])
def test_a_scale_that_is_not_finite_is_refused(scale):
    x = torch.randn(1, 24, 1, 8)
    with pytest.raises(ValueError, match=r"scale is .* finite"):
        softmax_attention(x, x, x, scale=scale)
    with pytest.raises(ValueError, match=r"scale is .* finite"):
        delta_attention(x, x, x, x[..., 0], scale=scale)


def test_the_output_of_sdpa_can_be_changed_in_place():
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 2, 24, 2, 8).unbind())
    want = torch.autograd.grad(2 * softmax_attention(q, k, v).sum(), q)
    with patch.object(softmax, "_suits_sdpa", return_value=True):  # As on a GPU.
        got = torch.autograd.grad(softmax_attention(q, k, v).mul_(2).sum(), q)
    torch.testing.assert_close(got, want)


@halves
@pytest.mark.parametrize("rule", ["softmax", "global", "causal"])
def test_half_precision_gradients_under_offsets(kernels, rule, dtype):
    edges.check_offsets(rule, dtype)


@halves
def test_keeping_the_wide_output_changes_nothing(kernels, dtype):
    inputs = oracles.random_qkv(2, 67, 131, 2, 1, 16, 24, dtype)

    def without_the_hint(q, k, v):
        call = softmax._call(q, k, v, (None, None), None, None, None)
        assert call.keep_wide
        return _operators.softmax(call._replace(keep_wide=False))[0]

    got, want = (oracles.evaluate(f, inputs) for f in (softmax_attention, without_the_hint))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
