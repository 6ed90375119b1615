"""Inputs and plain float64 statements for the tests of the approximate attentions."""

import torch

from fast_transformers.masking import FullMask


def sequence(*values):
    """One sample, one head and width 1."""
    return torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)


def random_qkv(length=11, keys=11, *, key_heads=2, width=4, value_width=3, dtype=torch.float32):
    """Three samples with two query heads."""
    shapes = (length, 2, width), (keys, key_heads, width), (keys, key_heads, value_width)
    return [torch.randn(3, *shape, dtype=dtype, requires_grad=True) for shape in shapes]


def ragged(length):
    """Bool (3, length): a whole sample, one padded on the left with a hole, and a short one."""
    real = torch.ones(3, length, dtype=torch.bool)
    real[1, :2] = real[1, 5] = real[2, 3:] = False
    return real


def seeded_call(attention, q, k, v, attn_mask=None, real_queries=None, real_keys=None, seed=1):
    lengths = [None if real is None else FullMask(real) for real in (real_queries, real_keys)]
    torch.default_generator.manual_seed(seed)
    return attention(q, k, v, attn_mask, *lengths)


def softmax_over(scores, allowed):
    """Along the last axis; zeros where nothing is allowed."""
    return scores.masked_fill(~allowed, -1e300).softmax(-1) * allowed


def best(scores, allowed, count):
    """Bool: the `count` allowed entries of each row that score highest."""
    rank = scores.masked_fill(~allowed, -torch.inf).argsort(descending=True).argsort()
    return (rank < count) & allowed


def heads_first(q, k, v):
    """Float64 (N, H, length, width), with grouped heads repeated."""
    return [
        x.double().repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v)
    ]


def assert_same_with_gradients(actual, expected, inputs):
    cotangent = torch.randn_like(actual)
    assert actual.is_contiguous()
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=1e-4, atol=2e-5)
    got, want = (
        torch.autograd.grad(y, inputs, cotangent.to(y.dtype), materialize_grads=True)
        for y in (actual, expected)
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-5)


def assert_values(actual, expected):
    expected = torch.tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.flatten(), expected, rtol=0, atol=1e-3)
