import math

import pytest
import torch
from approximate_helpers import (
    assert_same_with_gradients,
    assert_values,
    heads_first,
    ragged,
    random_qkv,
    sequence,
    softmax_over,
)

from fast_transformers.attention import AFTFullAttention, AFTSimpleAttention
from fast_transformers.functional import aft
from fast_transformers.masking import FullMask, TriangularCausalMask


def formula(q, k, v, allowed, logits=lambda k: k):
    """`logits` takes keys (N, H, D, 1, S), and `allowed` is (N, L, S)."""
    q, k, v = heads_first(q, k, v)
    z = logits(k.mT[:, :, :, None])
    weights = softmax_over(*torch.broadcast_tensors(z, allowed[:, None, None]))
    return (q.sigmoid() * torch.einsum("nhdls,nhsd->nhld", weights, v)).transpose(1, 2)


def with_nan_padding(q, k, v, real):
    return q, *(x.where(real[..., None, None], torch.nan) for x in (k, v))


def unbiased():
    attention = AFTFullAttention(4, 2)
    torch.nn.init.zeros_(attention.u)
    return attention


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("pattern", ["all", "causal", "per sample"])
@pytest.mark.parametrize(("key_heads", "jump"), [(2, 0), (1, 0), (2, 60)])
def test_full_matches_its_formula(monkeypatch, legacy, pattern, key_heads, jump):
    monkeypatch.setattr(aft, "_BLOCK_ELEMENTS", 800)
    keys = 9 if pattern == "causal" else 7
    inputs, real = random_qkv(9, keys, key_heads=key_heads, width=3), ragged(keys)
    inputs[1].data[:, -1] += jump
    real[2] = False
    ones = torch.ones(9, keys, dtype=torch.bool)
    mask = {"all": ones, "causal": ones.tril(), "per sample": torch.rand(3, 9, keys) < 0.5}[pattern]
    attention = AFTFullAttention(10, 2, aft_legacy=legacy)
    for parameter in attention.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    w = attention.u[:9].double() @ attention.v[:keys].double().T
    actual = attention(*with_nan_padding(*inputs, real), mask, None, real)
    expected = formula(*inputs, mask & real[:, None], lambda k: k * w if legacy else k + w)
    assert_same_with_gradients(actual, expected, [*inputs, attention.u, attention.v])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("length", "keys", "key_heads"), [(11, 11, 2), (16, 8, 1), (5, 14, 2)])
def test_simple_matches_its_formula(causal, length, keys, key_heads):
    inputs, real = random_qkv(length, keys, key_heads=key_heads, width=3), ragged(keys)
    real[2] = False
    mask = TriangularCausalMask(length) if causal else None
    actual = AFTSimpleAttention()(*with_nan_padding(*inputs, real), mask, None, real)
    allowed = real[:, None].expand(3, length, keys)
    expected = formula(*inputs, allowed.tril() if causal else allowed)
    assert_same_with_gradients(actual, expected, inputs)


def test_simple_legacy_divides_each_term_by_its_own_prefix():
    inputs, real = random_qkv(width=3), ragged(11)
    attention = AFTSimpleAttention(aft_legacy=True)
    actual = attention(*with_nan_padding(*inputs, real), TriangularCausalMask(11), None, real)
    q, k, v = (x.double() for x in inputs)
    weights = k.exp() * real[..., None, None]
    expected = q.sigmoid() * (weights * v / weights.cumsum(1).clamp(min=1e-30)).cumsum(1)
    assert_same_with_gradients(actual, expected, inputs)


def test_full_adds_keys_and_bias():
    y = unbiased()(sequence(0, 0), sequence(0, math.log(3)), sequence(0, 1))
    assert_values(y, [0.375, 0.375])


def test_full_takes_a_causal_mask():
    y = unbiased()(sequence(0, 0), sequence(1, -1), sequence(0, 1), TriangularCausalMask(2))
    assert_values(y, [0, 0.0596])


@pytest.mark.parametrize("build", [AFTSimpleAttention, unbiased])
@pytest.mark.parametrize("last_key", [0, 200, 1e30])
def test_causal_weights_sum_to_one_whatever_follows(build, last_key):
    q, k, v = sequence(0, 0, 0), sequence(0, 0, last_key), sequence(1, 1, 1)
    assert_values(build()(q, k, v, TriangularCausalMask(3)), [0.5, 0.5, 0.5])


def test_bad_input_is_named():
    for attention in AFTFullAttention(), AFTSimpleAttention():
        with pytest.raises(ValueError, match="value_dimensions"):
            attention(*random_qkv())
    with pytest.raises(ValueError, match="max_sequence_length is 10"):
        AFTFullAttention(10)(*random_qkv(width=3))
    with pytest.raises(ValueError, match="attn_mask is neither"):
        AFTSimpleAttention()(*random_qkv(width=3), FullMask(torch.eye(11, dtype=torch.bool)))


@pytest.mark.parametrize("kind", [AFTFullAttention, AFTSimpleAttention])
@pytest.mark.parametrize("legacy", [False, True])
def test_a_state_dict_says_which_formula_it_is_for(kind, legacy):
    trained, call = kind(aft_legacy=legacy), (*torch.randn(3, 1, 5, 2, 4), TriangularCausalMask(5))
    stating, silent = trained.state_dict(), dict(trained.named_parameters())
    for options, weights in ({}, stating), ({"aft_legacy": legacy}, silent):
        (model := kind(**options)).load_state_dict(weights)
        assert torch.equal(model(*call), trained(*call))
    with pytest.raises(RuntimeError, match=f"are for aft_legacy={legacy}"):
        kind(aft_legacy=not legacy).load_state_dict(stating)
    with pytest.raises((RuntimeError, ValueError), match="do not say which formula"):
        (model := kind()).load_state_dict(silent)
        (again := kind()).load_state_dict(model.state_dict())
        again(*call[:3])  # Without a causal mask, aft-simple has one formula.
        again(*call)
