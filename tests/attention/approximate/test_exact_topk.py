import pytest
import torch
from approximate_helpers import (
    assert_same_with_gradients,
    best,
    heads_first,
    ragged,
    random_qkv,
    softmax_over,
)

from fast_transformers.attention import ExactTopKAttention, FullAttention
from fast_transformers.masking import FullMask, TriangularCausalMask


@pytest.mark.parametrize("topk", [1, 4, 11])
@pytest.mark.parametrize("pattern", ["all", "causal", "per sample"])
@pytest.mark.parametrize("key_heads", [1, 2])
def test_output_and_weights_match_the_formula(backend, topk, pattern, key_heads):
    inputs, real = random_qkv(key_heads=key_heads), ragged(11)
    mask = {
        "all": FullMask(11),
        "causal": TriangularCausalMask(11),
        "per sample": FullMask(torch.rand(3, 11, 11) < 0.5),
    }[pattern]
    q, k, v = heads_first(*inputs)
    scores = 0.7 * q @ k.mT
    allowed = (mask.bool_matrix & real[:, None])[:, None].expand_as(scores)
    weights = softmax_over(scores, best(scores, allowed, topk))

    attention = ExactTopKAttention(topk, softmax_temp=0.7).eval()
    q, k, v_dirty = inputs[0], *(x.where(real[..., None, None], torch.nan) for x in inputs[1:])
    torch.testing.assert_close(attention.attention_weights(q, k, mask, real), weights.float())
    actual = attention(q, k, v_dirty, mask, None, real)
    assert_same_with_gradients(actual, (weights @ v).transpose(1, 2), inputs)


def test_reaches_full_attention_in_the_limit(backend):
    inputs = random_qkv(5, 9)
    actual, expected = (kind().eval()(*inputs) for kind in (ExactTopKAttention, FullAttention))
    assert_same_with_gradients(actual, expected, inputs)


def test_dropout_acts_in_training():
    attention, (q, k, v) = ExactTopKAttention(1, attention_dropout=0.5), random_qkv()
    assert set(attention(q, k, torch.ones_like(v)).unique().tolist()) == {0, 2}


@pytest.mark.parametrize("topk", [0, 2.9])
def test_topk_must_be_a_positive_whole_number(topk):
    with pytest.raises(ValueError, match="topk"):
        ExactTopKAttention(topk)
