"""Small cases behind docs/migrating.md that no test of a single module has."""

import pytest
import torch
from model_helpers import WIDTH, decoder, encoder, sequence, steps, zero_qk
from torch.testing import assert_close

from fast_transformers.aggregate import aggregate
from fast_transformers.attention import (
    AFTSimpleAttention,
    CausalLinearAttention,
    FullAttention,
    LinearAttention,
    LocalAttention,
    ReformerAttention,
)
from fast_transformers.builders import AttentionBuilder
from fast_transformers.feature_maps import Favor, RandomFourierFeatures
from fast_transformers.functional import linear_attention
from fast_transformers.local_product import local_weighted_average
from fast_transformers.masking import LengthMask, TriangularCausalMask
from fast_transformers.utils import to_recurrent


def about(*numbers):
    return pytest.approx(numbers, abs=1e-3)


def test_causal_aft_simple_old_and_new():
    causal, real = TriangularCausalMask(3), torch.tensor([[False, True, True]])
    assert zero_qk(AFTSimpleAttention(aft_legacy=True), [1] * 3, causal) == about(0.5, 0.75, 0.917)
    assert zero_qk(AFTSimpleAttention(), [1] * 3, causal, None, real) == about(0, 0.5, 0.5)


@pytest.mark.filterwarnings("ignore:.*not strictly causal")
def test_a_later_token_moves_the_chunks_of_reformer():
    attention, second_outputs = ReformerAttention(1, bits=1, rounds=1).eval(), []
    for last in (1, -1):
        torch.manual_seed(0)
        q = sequence(1, -1, last)
        second_outputs.append(attention(q, q, sequence(1, 2, 4), TriangularCausalMask(3))[0, 1])
    assert torch.cat(second_outputs).flatten().tolist() == about(2, 1.881)


def test_causal_linear_with_far_fewer_keys_than_queries(backend):
    y = CausalLinearAttention(1)(torch.zeros(1, 200, 1, 1), sequence(0, 0), sequence(1, 3))
    assert y.flatten().tolist() == about(1, *[2] * 199)


def test_a_causal_state_carries_the_mean_on(backend):
    zeros = sequence(0, 0)
    _, state = linear_attention(zeros, zeros, sequence(1, 2), causal=True, return_state=True)
    y = linear_attention(zeros, zeros, sequence(3, 4), causal=True, state=state)
    assert y.flatten().tolist() == about(2, 2.5)


@pytest.mark.parametrize("attention", [CausalLinearAttention(3), LocalAttention(3).eval()])
def test_second_derivatives_behind_a_kernel(attention, backend):
    def curvature(function, x):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)[0]

    def by_weights(x):
        return torch.einsum("nhls,nshd->nlhd", attention.attention_weights(x, x), x)

    x = torch.randn(1, 5, 2, 3, requires_grad=True)
    expected = curvature(by_weights, x.double()).float()
    found = curvature(lambda x: attention(x, x, x), x)
    assert_close(found, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


def test_local_average_takes_an_expanded_gradient():
    a, v = torch.ones(1, 1, 3, 2, requires_grad=True), torch.ones(1, 1, 3, 4, requires_grad=True)
    local_weighted_average(a, v).sum().backward()
    assert a.grad.flatten().tolist() == [0, 4, 4, 4, 4, 4]
    assert v.grad.flatten().tolist() == [2] * 8 + [1] * 4


def test_aggregate_reads_a_strided_last_axis():
    x, groups = torch.arange(6.0).view(1, 1, 2, 3).mT, torch.tensor([[[0, 1, 0]]]).int()
    assert aggregate(x, groups, torch.ones(1, 1, 2)).tolist() == [[[[2, 8], [1, 4]]]]


@torch.no_grad()
def test_stabilized_steps_equal_the_parallel_model_whatever_else_starts():
    favor = Favor.factory(stabilize=True, deterministic_eval=True)
    model, x = encoder("causal-linear", feature_map=favor), torch.randn(2, 6, WIDTH)
    twin = to_recurrent(model)
    _, state = steps(twin, x[:, :3])
    twin(x[:, 5])
    assert_close(steps(twin, x[:, 3:], state=state)[0], model(x)[:, 3:])


def test_stabilized_features_keep_their_range_under_float16_autocast(backend):
    q, k = torch.randn(2, 1, 9, 2, 8)
    with torch.autocast("cpu", torch.float16):
        y = LinearAttention(8, Favor.factory(stabilize=True))(q, k, torch.ones_like(k))
    assert_close(y, torch.ones_like(k).half())


def test_a_loaded_model_keeps_its_features():
    saved, loaded = (encoder("linear", feature_map=Favor.factory(redraw=1000)) for _ in range(2))
    x = torch.randn(1, 4, WIDTH)
    expected = saved(x)
    loaded.load_state_dict(saved.state_dict())
    assert_close(loaded(x), expected)


def test_two_layers_share_one_feature_map():
    shared, x = Favor(6), torch.randn(1, 4, WIDTH, requires_grad=True)
    model = encoder("linear", feature_map=lambda _: shared)
    (model(x) + model(x))[..., 0].sum().backward()
    assert x.grad.isfinite().all() and x.grad.any()


def test_an_odd_number_of_features_keeps_its_scale():
    feature_map = RandomFourierFeatures(4, n_dims=7)
    feature_map.new_feature_map("cpu")
    assert feature_map(torch.randn(4)).square().sum().item() == pytest.approx(6 / 7)


def test_a_temperature_of_zero_is_the_default():
    q, k, v = torch.randn(3, 1, 5, 2, 4)
    assert_close(FullAttention(0).eval()(q, k, v), FullAttention(0.5).eval()(q, k, v))


def test_padded_queries_are_computed_outside_the_clustered_family():
    lengths = LengthMask([1], 2)
    assert zero_qk(FullAttention(), [3, 9], None, lengths, lengths) == about(3, 3)


@pytest.mark.parametrize(
    "name", ["clustered", "improved-clustered", "causal-improved-clustered", "reformer"]
)
def test_builders_default_to_63_bits(name):
    assert AttentionBuilder.from_kwargs(clusters=2).get(name).bits == 63


def test_builders_read_text_and_refuse_nonsense():
    assert AttentionBuilder.from_kwargs(masked="False").get("reformer").masked is False
    for topk in (0, 2.9):
        with pytest.raises(ValueError, match="topk"):
            AttentionBuilder.from_kwargs(topk=topk).get("exact-topk")


def test_the_memory_is_as_wide_as_the_cross_heads():
    model, x = decoder(cross_n_heads=2), torch.randn(1, 3, WIDTH)
    assert model.layers[0].cross_attention.key_projection.in_features == 8
    with pytest.raises(ValueError, match="cross_n_heads"):
        model(x, x)
