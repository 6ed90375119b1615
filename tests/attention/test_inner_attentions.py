"""The formulas of the exact and linear attentions, against direct statements of them."""

import pytest
import torch
from model_helpers import sequence
from torch.nn.functional import elu
from torch.testing import assert_close

from fast_transformers.attention import (
    CausalLinearAttention,
    ConditionalFullAttention,
    FullAttention,
    LinearAttention,
    LocalAttention,
)
from fast_transformers.attention.causal_linear_attention import causal_linear
from fast_transformers.feature_maps import ActivationFunctionFeatureMap, Favor
from fast_transformers.masking import LengthMask, TriangularCausalMask


def inputs(queries=5, keys=7, key_heads=4):
    shapes = (2, queries, 4, 6), (2, keys, key_heads, 6), (2, keys, key_heads, 3)
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def dots(q, k):
    return torch.einsum("nlhe,nshe->nhls", q, k)


def apply(weights, v):
    return torch.einsum("nhls,nshd->nlhd", weights, v)


@pytest.mark.parametrize(("temperature", "scale"), [(None, 6**-0.5), (0, 6**-0.5), (2.0, 2.0)])
def test_softmax_temp_multiplies_the_scores(temperature, scale):
    q, k, v = inputs()
    expected = apply((scale * dots(q, k)).softmax(-1), v)
    assert_close(FullAttention(temperature).eval()(q, k, v), expected)


@pytest.mark.parametrize("context", [1, 2, 5])
def test_local_window(context):
    q, k, v = inputs()
    distance = torch.arange(7) - torch.arange(5)[:, None]
    outside = (distance < -(context // 2)) | (distance > -(-context // 2) - 1)
    expected = apply(dots(q, k).masked_fill(outside, -torch.inf).softmax(-1), v)
    assert_close(LocalAttention(context, 1.0).eval()(q, k, v), expected)


@pytest.mark.parametrize("lengths", [(5, 5), (3, 6), (200, 2)])
@pytest.mark.parametrize("cls", [LinearAttention, CausalLinearAttention])
def test_linear_formula(cls, lengths):
    q, k, v = inputs(*lengths)
    weights = dots(elu(q) + 1, elu(k) + 1)
    weights = weights.tril() if cls is CausalLinearAttention else weights
    assert_close(cls(6, eps=0.1)(q, k, v), apply(weights / (weights.sum(-1, True) + 0.1), v))


def test_causal_linear_function():
    q, k, v = inputs(5, 5)
    assert_close(causal_linear(q, k, v), apply(dots(q, k).tril(), v))


def test_eps_is_added_to_the_denominator():
    y = LinearAttention(1)(sequence(-7), sequence(-7), sequence(1))
    assert y.item() == pytest.approx(0.454, abs=1e-3)


@pytest.mark.parametrize("cls", [LinearAttention, CausalLinearAttention])
@pytest.mark.parametrize(("length", "qk", "value"), [(256, 2.0, 2.0), (2048, 0.0, 1.0)])
def test_sums_do_not_overflow_under_float16_autocast(cls, length, qk, value):
    ones = torch.ones(1, length, 1, 64)
    with torch.autocast("cpu", torch.float16):
        y = cls(64)(qk * ones, qk * ones, value * ones)
    assert_close(y, (value * ones).half())


WITH_WEIGHTS = [
    lambda: FullAttention(),
    lambda: LocalAttention(4),
    lambda: LinearAttention(6),
    lambda: CausalLinearAttention(6),
    lambda: LinearAttention(6, Favor.factory(n_dims=8)),
    lambda: CausalLinearAttention(6, Favor.factory(n_dims=8)),
]


@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("make", WITH_WEIGHTS)
def test_weights_times_values_is_the_output(make, key_heads):
    attention = make().double().eval()
    q, k, v = inputs(6, 6, key_heads)
    k[1, 2:] = torch.nan
    mask = None if type(attention) is LinearAttention else TriangularCausalMask(6)
    lengths = LengthMask([6, 2])
    output = attention(q, k, v, mask, None, lengths)
    weights = attention.attention_weights(q, k, mask, lengths)
    assert output.is_contiguous()
    assert_close(apply(weights, v.repeat_interleave(4 // key_heads, 2)), output)


@pytest.mark.parametrize("make", WITH_WEIGHTS)
def test_padded_keys_and_values_reach_no_gradient(make):
    q, k, v = inputs(6, 6)
    k[1, 2:] = v[1, 2:] = torch.nan
    tensors = [x.requires_grad_() for x in (q, k, v)]
    output = make().double()(*tensors, key_lengths=LengthMask([6, 2]))
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(output.sum(), tensors))


@pytest.mark.parametrize("feature_map", [None, Favor.factory(n_dims=8)])
def test_zero_queries_and_keys_have_even_weights(feature_map):
    zeros = torch.zeros(1, 4, 1, 2)
    weights = LinearAttention(2, feature_map).attention_weights(zeros, zeros)
    assert_close(weights, torch.full((1, 1, 4, 4), 0.25))


def test_a_feature_map_is_called_in_order_on_4d_tensors():
    calls = []

    class Recorder(ActivationFunctionFeatureMap):
        def new_feature_map(self, device):
            calls.append(device)

        def forward(self, x):
            calls.append(x.shape)
            return x.exp()

    q, k, v = inputs()
    LinearAttention(6, Recorder.factory(None))(q, k, v)
    assert calls == [q.device, q.shape, k.shape]


def test_a_hook_on_the_default_feature_map_is_honoured():
    attention, (q, k, v) = LinearAttention(6, eps=0), inputs()
    attention.feature_map.register_forward_hook(lambda module, args, y: torch.ones_like(y))
    assert_close(attention(q, k, v), v.mean(1, keepdim=True).expand(-1, 5, -1, -1))


def test_features_may_be_wider_than_the_values():
    attention = LinearAttention(6, ActivationFunctionFeatureMap.factory(lambda x: x.double().exp()))
    q, k, v = inputs()
    assert_close(attention(q.float(), k.float(), v.float()), attention(q, k, v).float())


@pytest.mark.parametrize("make", [FullAttention, lambda **kw: LocalAttention(4, **kw)])
def test_dropout_follows_the_child_module(make):
    attention, (q, k, v) = make(attention_dropout=0.5), inputs()
    assert not torch.equal(attention(q, k, v), attention(q, k, v))
    attention.dropout.p = 0.0
    assert_close(attention(q, k, v), make().eval()(q, k, v))


@pytest.mark.parametrize(("lengths", "is_full"), [((5, 5), True), ((6, 5), False), ((5, 6), False)])
def test_conditional_full_switches_on_either_length(lengths, is_full):
    attention, tensors = ConditionalFullAttention(LinearAttention(6), 5).eval(), inputs(*lengths)
    branch = attention.full_attention if is_full else attention.other_attention
    assert_close(attention(*tensors), branch(*tensors))
