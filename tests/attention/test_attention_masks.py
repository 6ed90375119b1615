"""What attentions make of the masks they are given."""

import pytest
import torch
from model_helpers import CAUSAL_TYPES, WIDTH, encoder, zero_qk
from torch.testing import assert_close

from fast_transformers.attention import (
    CausalLinearAttention,
    ConditionalFullAttention,
    FullAttention,
    LinearAttention,
    LocalAttention,
)
from fast_transformers.masking import FullMask, LengthMask, TriangularCausalMask

T, F, NAN = True, False, float("nan")
ALL_TYPES = [*CAUSAL_TYPES, "linear", "conditional-full:linear"]


def about(*numbers):
    return pytest.approx(numbers, abs=1e-4)


def bools(*rows):
    return torch.tensor(rows)


def test_a_row_with_no_allowed_key_is_zero():
    assert zero_qk(FullAttention(), [1, 3], FullMask(bools([T, T], [F, F]))) == about(2, 0)
    mask = bools([T, T, T], [F, F, F], [T, T, T])
    assert zero_qk(LocalAttention(3), [1, 2, 6], mask) == about(1.5, 0, 4)


@pytest.mark.parametrize("attention", [FullAttention(), LinearAttention(1)])
def test_nan_in_padding_reaches_no_output(attention):
    assert zero_qk(attention, [1, 3, NAN], key_lengths=LengthMask([2], 3)) == about(2, 2, 2)


@pytest.mark.parametrize("attention", [FullAttention(), LinearAttention(1)])
def test_lengths_that_padded_nothing_are_read_again(attention):
    lengths = LengthMask([3])
    assert zero_qk(attention, [1, 3, 8], key_lengths=lengths) == about(4, 4, 4)
    lengths.lengths[0] = 2
    assert zero_qk(attention, [1, 3, 8], key_lengths=lengths) == about(2, 2, 2)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_local_rows_far_from_real_keys_are_zero(dtype):
    lengths = LengthMask(torch.tensor([2], dtype=dtype), 6)
    assert zero_qk(LocalAttention(2), range(1, 7), key_lengths=lengths) == about(1, 1.5, 2, 0, 0, 0)


def test_an_even_window_sees_more_behind():
    assert zero_qk(LocalAttention(2), [1, 2, 4, 8]) == about(1, 1.5, 3, 6)


def test_linear_takes_a_mask_with_equal_rows():
    mask = bools(*[[T, F, T]] * 3)
    assert zero_qk(LinearAttention(1), [1, 9, 3], FullMask(mask)) == about(2, 2, 2)
    assert zero_qk(LinearAttention(1), [1, 9, 3], mask, None, bools([F, T, T])) == about(3, 3, 3)
    for uneven in (TriangularCausalMask(3), TriangularCausalMask(2), torch.eye(3) > 0):
        with pytest.raises(RuntimeError, match="attn_mask"):
            zero_qk(LinearAttention(1), [1, 9, 3], uneven)


def test_a_causal_type_is_causal_without_a_mask():
    attention = CausalLinearAttention(1)
    for mask in (None, TriangularCausalMask(4), TriangularCausalMask(9)):
        assert zero_qk(attention, [1, 2, 3, 4], mask) == about(1, 1.5, 2, 2.5)
    with pytest.raises(RuntimeError, match="lower triangular"):
        zero_qk(attention, [1, 2, 3, 4], FullMask(4))


@pytest.mark.parametrize(
    "attention", [FullAttention(), LocalAttention(9), CausalLinearAttention(1)]
)
def test_left_padding(attention):
    masks = TriangularCausalMask(3), None, FullMask(bools([F, T, T]))
    assert zero_qk(attention, [9, 2, 4], *masks) == about(0, 2, 3)


@pytest.mark.parametrize("attention", [FullAttention(), LocalAttention(9), LinearAttention(1)])
def test_masks_of_other_sizes(attention):
    values = [1, 3, 8, 8]
    assert zero_qk(attention, values, key_lengths=LengthMask([2])) == about(2, 2, 2, 2)
    for everything in (FullMask(3), TriangularCausalMask(1), torch.ones(7, 2) > 0):
        assert zero_qk(attention, values, everything, None, FullMask(3)) == about(5, 5, 5, 5)
    for too_long in (LengthMask([9]), LengthMask([9], 4)):
        assert zero_qk(attention, values, key_lengths=too_long) == about(5, 5, 5, 5)
    with pytest.raises(ValueError, match=r"attn_mask is \(3, 3\), but there are 4"):
        zero_qk(attention, values, TriangularCausalMask(3))
    for wrong in (LengthMask([2], 9), LengthMask([2, 2]), bools([T, F])):
        with pytest.raises(ValueError, match="key_lengths"):
            zero_qk(attention, values, key_lengths=wrong)


def test_a_3d_mask_is_per_sample_and_a_4d_one_per_head():
    q, k, v = torch.randn(3, 2, 5, 2, 4)
    mask, attention = torch.rand(2, 5, 5) > 0.4, FullAttention().eval()
    each = [attention(q[[n]], k[[n]], v[[n]], mask[n]) for n in range(2)]
    assert_close(attention(q, k, v, FullMask(mask)), torch.cat(each))
    assert_close(attention(q, k, v, mask[:, None]), torch.cat(each))
    assert_close(attention(q, k, v, mask[None])[:, :, 1], attention(q, k, v, mask[1])[:, :, 1])
    with pytest.raises(ValueError, match="2 samples"):
        attention(q, k, v, torch.rand(3, 5, 5) > 0.5)


@pytest.mark.parametrize("name", ALL_TYPES)
def test_padding_given_as_attn_mask_points_to_length_mask(name):
    with pytest.raises(ValueError, match="length_mask"):
        encoder(name)(torch.randn(2, 5, WIDTH), LengthMask([5, 3]))


@pytest.mark.parametrize("name", ALL_TYPES)
def test_one_row_of_lengths_serves_the_batch(name):
    model, x = encoder(name), torch.randn(2, 5, WIDTH)
    assert_close(model(x, None, LengthMask([3], 5)), model(x, None, LengthMask([3, 3], 5)))


@pytest.mark.parametrize("name", ALL_TYPES)
def test_an_empty_sample_leaves_gradients_finite(name):
    model = encoder(name)
    model(torch.randn(2, 4, WIDTH), length_mask=LengthMask([4, 0]))[0].square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("name", ALL_TYPES)
def test_real_rows_ignore_nan_on_either_side(name):
    model, x = encoder(name, rotary=True), torch.randn(1, 4, WIDTH)
    padded = torch.nn.functional.pad(x, (0, 0, 1, 2), value=NAN)
    masks = [TriangularCausalMask(n) if name in CAUSAL_TYPES else None for n in (4, 7)]
    real = bools([F, T, T, T, T, F, F])
    assert_close(model(padded, masks[1], real)[:, 1:5], model(x, masks[0]))


@pytest.mark.parametrize("name", ALL_TYPES)
@pytest.mark.parametrize("shape", [(0, 3, WIDTH), (2, 0, WIDTH)])
def test_empty_input(name, shape):
    assert encoder(name, rotary=True)(torch.randn(shape)).shape == shape


def test_a_mask_must_be_boolean():
    with pytest.raises(ValueError, match=r"length_mask is a torch.int64 tensor.*LengthMask"):
        encoder()(torch.randn(2, 3, WIDTH), length_mask=torch.tensor([3, 2]))


def test_conditional_full_masks_follow_the_branch():
    attention = ConditionalFullAttention(LinearAttention(1), length_limit=2)
    assert zero_qk(attention, [1, 3], TriangularCausalMask(2)) == about(1, 2)
    with pytest.raises(RuntimeError, match="causal-linear"):
        zero_qk(attention, [1, 3, 5], TriangularCausalMask(3))


@pytest.mark.parametrize("limit", [2, 3])
def test_conditional_full_around_a_causal_type_is_causal_at_every_length(limit):
    attention = ConditionalFullAttention(CausalLinearAttention(1), length_limit=limit)
    assert zero_qk(attention, [1, 3, 5]) == about(1, 2, 3)
