"""Softmax attention in bytes, against a loop over integers."""

import math

import pytest
import torch

from fast_transformers.backends.int8 import cache_parts, rounded
from fast_transformers.backends.native import _int8
from fast_transformers.functional import softmax_attention
from fast_transformers.functional.int8 import cache_rows


@pytest.fixture(params=["best", "plain"])
def dots(request, kernels, monkeypatch):
    """Each back end, with the processor's dot products and without."""
    if request.param == "plain":
        monkeypatch.setattr(_int8, "best_dots", lambda rows: "plain")


def drawn(length, keys, width=64, value_width=64, heads=3, key_heads=1, batch=2):
    torch.manual_seed(length + keys + width)
    shapes = (length, heads, width), (keys, key_heads, width), (keys, key_heads, value_width)
    return [torch.randn(batch, *shape) for shape in shapes]


def as_cache(x):
    return cache_rows(x.transpose(1, 2)).transpose(1, 2)


def reference(q, k, v, allowed):
    """One head without padding: the output and the lse. Both products are sums of int64."""
    q, centres = q * q.shape[1] ** -0.5, torch.zeros(len(k), q.shape[1])
    if k.dtype is torch.int8:
        (k, k_steps), (v, v_steps) = cache_parts(k), cache_parts(v)
    else:
        centres[0] = k[0]
        for j in range(1, len(k)):
            centres[j] = k[1] * ((k[j] - k[1]).abs().max() < k[j].abs().max())
        (k, k_steps), (v, v_steps) = rounded(k - centres), rounded(v)
    whole, q_steps = rounded(torch.nn.functional.pad(q, (0, q.shape[1] % 2)), in_pairs=True)
    scores = (whole[:, : q.shape[1]].long() @ k.long().T).double() * q_steps * k_steps.T
    scores = (scores + q @ centres.T).where(allowed, -math.inf)
    y = 0
    for weights, values in zip((scores.softmax(1) * v_steps.T).split(64, 1), v.split(64)):  # noqa: B905
        pairs = torch.nn.functional.pad(weights, (0, len(values) % 2)).unflatten(1, (-1, 2))
        step = pairs.sum(2).amax(1, keepdim=True).clamp(min=1e-300) / 255
        y = y + ((weights / step).round().long() @ values.long()) * step
    return y.float(), scores.logsumexp(1).float()


def check(q, k, v, flips=0.03, behind=None):
    """The last bit of an exponential may flip a weight by one step, in a few rows."""
    offset = k.shape[1] - q.shape[1]
    allowed = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(offset)
    allowed = allowed if behind is None else allowed.triu(offset - behind)
    options = {"offset": offset, "window": behind and (behind, 0), "return_lse": True}
    y, lse = softmax_attention(q, k, v, causal=True, int8=True, **options)
    errors, group = [], q.shape[2] // k.shape[2]
    for n in range(len(q)):
        for h in range(q.shape[2]):
            rows, sums = reference(q[n, :, h], k[n, :, h // group], v[n, :, h // group], allowed)
            torch.testing.assert_close(lse[n, :, h], sums, rtol=1e-5, atol=1e-5)
            errors.append((y[n, :, h] - rows).abs().amax(1) / rows.abs().max())
    errors = torch.cat(errors)
    assert errors.max() < 0.01 and (errors > 1e-5).sum() <= math.ceil(flips * len(errors))


@pytest.mark.parametrize("is_cache", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [(1, 1), (1, 700), (5, 70, 7, 19), (2, 130, 128, 128, 4, 2), (150, 150), (70, 99, 81, 33)],
)
def test_it_equals_the_integers(dots, sizes, is_cache):
    q, k, v = drawn(*sizes)
    k, v = map(as_cache, (k, v)) if is_cache else (k, v)
    check(q, k, v)
    check(q, k, v, behind=40)


@pytest.mark.parametrize("length", [1, 40])
@pytest.mark.parametrize("sign", [1, -1])
def test_nothing_saturates(dots, length, sign):
    """Every byte is at its limit: pairs of weights of 128 + 128, and then of 255 + 0."""
    q, k, v = (torch.ones_like(x) for x in drawn(length, 130))
    y = softmax_attention(q, as_cache(sign * k), as_cache(sign * v), int8=True)
    assert ((sign * y - 1).abs() < 1.01 / 255).all()  # 127.5 steps go either way.
    q[..., 1::2], k[:, 1::2] = 0, -1
    check(40 * q, as_cache(sign * k), as_cache(sign * v), flips=0)


def options_for(length):
    torch.manual_seed(0)
    real, offset = torch.rand(2, 200) < 0.8, 200 - length
    return {
        "window": {"window": (70, 9), "offset": offset, "key_mask": real},
        "bool mask": {"mask": torch.rand(2, 4, length, 200) < 0.5},
        "float mask": {"mask": torch.randn(length, 200)},
        "softcap": {"softcap": 2.0, "sinks": torch.randn(4) + 4},
        "alibi": {"alibi": torch.rand(4) / 8, "offset": offset},
        "distance_bias": {"distance_bias": torch.randn(4, 21), "offset": offset},
        "blocks": {"blocks": (16, 4), "causal": True, "offset": offset},
        "scale": {"scale": -0.2},
        "dropout": {"dropout": 0.3},
    }


@pytest.mark.parametrize("length", [1, 200])
@pytest.mark.parametrize("name", options_for(1))
def test_every_option_is_near_floats(kernels, name, length):
    inputs, options = drawn(length, 200, 32, 32, 4, 2), options_for(length)[name]
    found = []
    for int8 in True, False:
        torch.manual_seed(0)
        found.append(softmax_attention(*inputs, int8=int8, **options))
    assert 1e-3 < (found[0] - found[1]).norm() / found[1].norm() < 0.03


@pytest.mark.parametrize("length", [1, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("first_with_it", [0, 1])
def test_a_key_bias_costs_no_precision(kernels, length, dtype, first_with_it):
    q, k, v = (x.to(dtype) for x in drawn(length, 100))
    k[:, first_with_it:] += 100 * torch.randn(64).to(dtype)
    found, expected = (softmax_attention(q, k, v, int8=x).float() for x in (True, False))
    assert (found - expected).norm() < 0.03 * expected.norm()


def assert_same_bytes(found, expected):
    errors = (found - expected).abs().amax(-1)
    assert errors.max() < 0.02 and (errors > 1e-5).sum() <= 0.01 * errors.numel()


@pytest.mark.parametrize("length", [1, 90])
@pytest.mark.parametrize("how", ["key_mask", "mask"])
def test_padding_and_other_samples_have_no_say(kernels, length, how):
    q, k, v = drawn(length, 637)
    options = {"window": (550, 0), "int8": True}
    alone = softmax_attention(q[:1], k[:1, 37:], v[:1, 37:], offset=600 - length, **options)
    real = torch.arange(637) >= torch.tensor([[37], [0]])
    k[0, :37], v[0, :37], k[1] = math.nan, math.inf, 1e9
    options[how] = real if how == "key_mask" else real[:, None, None]
    assert_same_bytes(softmax_attention(q, k, v, offset=637 - length, **options)[:1], alone)


@pytest.mark.parametrize("filler", [1e30, math.nan])
def test_later_tokens_have_no_say(kernels, filler):
    q, k, v = drawn(100, 100)
    before = softmax_attention(q, k, v, causal=True, int8=True)
    k[0, 70:] = v[:, 70:] = filler
    after = softmax_attention(q, k, v, causal=True, int8=True)
    assert torch.equal(after[:, :70], before[:, :70])
    assert not math.isnan(filler) or after[:, 70:].isnan().all()


def test_packed_sequences_are_as_alone(kernels):
    inputs, limits = drawn(160, 160, batch=1), torch.tensor([0, 3, 3, 90, 160])
    packed = softmax_attention(*inputs, cu_seqlens=limits, int8=True)
    parts = zip(*(x.split([3, 87, 70], 1) for x in inputs), strict=True)
    assert_same_bytes(packed, torch.cat([softmax_attention(*x, int8=True) for x in parts], 1))


@pytest.mark.parametrize(("length", "keys"), [(0, 5), (5, 0), (20, 0)])
def test_nothing_to_attend_to(kernels, length, keys):
    y = softmax_attention(*drawn(length, keys), int8=True)
    assert torch.equal(y, torch.zeros(2, length, 3, 64))


def test_a_gradient_is_an_error():
    q, k, v = drawn(3, 3)
    with pytest.raises(RuntimeError, match="int8=True is for inference"):
        softmax_attention(q, k, v.requires_grad_(), int8=True)
    with pytest.raises(RuntimeError, match="int8=True is for inference"):
        torch.func.jvp(lambda x: softmax_attention(x, k, k, int8=True), (q,), (q,))
    with torch.no_grad():
        assert softmax_attention(q, k, v, int8=True).isfinite().all()


@pytest.mark.parametrize("start", [0, -20_000])
@pytest.mark.parametrize("how", ["causal", "window", "key_mask", "cu_seqlens", "rows"])
def test_a_sloped_mask_hides_no_key_that_a_query_needs(kernels, how, start):
    inputs, places = drawn(100, 100, batch=1), torch.arange(100)
    slope = start + 200.0 * places[None]
    options = {"mask": slope} | {
        "causal": {"causal": True},
        "window": {"window": (3, 3)},
        "key_mask": {"key_mask": places[None] < 20},
        "cu_seqlens": {"cu_seqlens": torch.tensor([0, 20, 100])},
        "rows": {"mask": slope.where(places <= places[:, None], -math.inf)},
    }[how]
    found, exact = (softmax_attention(*inputs, int8=x, **options) for x in (True, False))
    assert (found - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(("addend", "causal"), [(-1e4, False), (-1e9, True), (-math.inf, True)])
def test_padding_under_a_float_mask_has_no_say(kernels, addend, causal):
    q, k, v = drawn(100, 100)
    options = {"mask": torch.where(torch.arange(100) < 7, addend, 0)[None], "causal": causal}
    before = softmax_attention(q, k, v, int8=True, **options)
    k[:, :7] = v[:, :7] = math.nan
    assert torch.equal(softmax_attention(q, k, v, int8=True, **options), before)
