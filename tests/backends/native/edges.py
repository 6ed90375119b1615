"""Scales and offsets at which rounding matters, against float64. Any back end can run these."""

from functools import partial

import oracles
import torch

from fast_transformers.functional import linear_attention, softmax_attention

SCALES = [0.0, -0.5, 1e-50, -1e-30, 3.0, 1e8, -1e30]


def assert_near(device, function, oracle, inputs, tolerance, floor=0.0):
    got = oracles.evaluate(function, {name: x.to(device) for name, x in inputs.items()})
    for name, want in oracles.evaluate(oracle, inputs, torch.float64).items():
        error = (got[name].cpu().double() - want).abs().max()
        assert error <= tolerance * max(floor, want.abs().max()), (name, error, want.abs().max())


def plain_causal(q, k, v, scale):
    scores = torch.einsum("nlhe,nshe->nhls", q, k) * scale
    scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    return torch.einsum("nhls,nshd->nlhd", scores.softmax(3), v)


def check_scale(scale, length, dtype, device="cpu"):
    inputs = oracles.random_qkv(1, length, length, 2, 2, 24, 24, dtype)
    function = partial(softmax_attention, causal=True, scale=scale)
    oracle = partial(plain_causal, scale=scale)
    assert_near(device, function, oracle, inputs, oracles.TOLERANCES[dtype], floor=1.0)


def check_offsets(rule, dtype, device="cpu"):
    """The gradients are as good as the dtype allows, each against its own size."""
    offset = 30 if dtype == torch.bfloat16 else 200
    for key_offset, value_offset in (offset, 3), (0, offset), (30, 30):
        q, k, v = torch.randn(3, 1, 70, 1, 32)
        inputs = {"q": 0.3 * q, "k": k + key_offset, "v": v + value_offset}
        if rule == "softmax":
            pair = softmax_attention, oracles.softmax_attention
        else:
            functions = linear_attention, oracles.linear_attention
            pair = [partial(function, causal=rule == "causal") for function in functions]
        inputs = {name: x.to(dtype) for name, x in inputs.items()}
        assert_near(device, *pair, inputs, 0.01)
