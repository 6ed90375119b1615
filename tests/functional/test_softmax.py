from functools import partial

import oracles
import pytest
import torch
from oracles import random_qkv

from fast_transformers import use_backend
from fast_transformers.functional import softmax_attention
from fast_transformers.functional.softmax import gathered_attention, softmax_weights

pytestmark = pytest.mark.usefixtures("kernels")
check = partial(oracles.assert_matches, softmax_attention, oracles.softmax_attention)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1, 1, 1, 1),
        (2, 63, 65, 2, 2, 25, 7),
        (1, 64, 64, 4, 2, 64, 64),
        (1, 65, 63, 3, 1, 16, 325),
        (3, 1, 130, 6, 2, 32, 32),
        (1, 2, 70, 1, 1, 325, 25),
        (11, 12, 12, 7, 7, 8, 8),
        (1, 600, 530, 1, 1, 8, 8),
        (0, 5, 5, 2, 2, 4, 4),
        (2, 0, 5, 2, 2, 4, 4),
        (2, 5, 0, 2, 2, 4, 4),
    ],
)
def test_sizes(sizes, causal):
    check(**random_qkv(*sizes), causal=causal)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sizes", [(2, 70, 131, 4, 2, 25, 40), (2, 1, 70, 2, 2, 32, 32)])
def test_low_precision(dtype, sizes):
    check(**random_qkv(*sizes, dtype), causal=True, offset=61)


@pytest.mark.parametrize("offset", [0, 40, -30, 500])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [(0, 0), (5, 70), (64, 63), (10**30, 3)])
def test_windows(window, causal, offset):
    check(**random_qkv(1, 150, 190, 2, 1, 8, 8), window=window, causal=causal, offset=offset)


@pytest.mark.parametrize("length", [1, 70])
def test_padding_is_never_read(length):
    inputs = random_qkv(3, length, 200, 2, 2, 16, 16)
    key_mask = torch.rand(3, 200) < 0.6
    key_mask[1, :140] = key_mask[2] = False
    inputs["k"][~key_mask] = inputs["v"][~key_mask] = torch.nan
    check(**inputs, key_mask=key_mask, causal=True, offset=100)


@pytest.mark.parametrize("length", [2, 67])
@pytest.mark.parametrize("shape", ["LS", "NHLS", "N1LS", "1H1S", "N1L1"])
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_masks(kind, shape, length):
    shape = [{"N": 2, "H": 4, "L": length, "S": 90, "1": 1}[axis] for axis in shape]
    mask = torch.rand(shape) < 0.7
    mask[..., 0, :] &= shape[-2] == 1
    if kind == "float":
        mask = torch.randn(shape).masked_fill(~mask, -torch.inf)
    check(**random_qkv(2, length, 90, 4, 2, 8, 8), mask=mask, scale=0.7)


def test_a_row_of_huge_finite_mask_values_is_uniform():
    inputs = random_qkv(1, 20, 20, 1, 1, 8, 8)
    inputs["q"].zero_()
    check(**inputs, mask=torch.full((20, 20), torch.finfo(torch.float32).min))


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (3, 9)}])
def test_packed_sequences(options):
    cu_seqlens = torch.tensor([0, 1, 1, 70, 75, 200], dtype=torch.int32)
    check(**random_qkv(1, 200, 200, 2, 1, 8, 8), cu_seqlens=cu_seqlens, **options)


@pytest.mark.parametrize("width", [16, 48])
@pytest.mark.parametrize(
    ("length", "keys"), [(2, 1), (3, 64), (3, 65), (15, 15), (65, 256), (130, 131), (9, 257)]
)
def test_short_sequences_of_narrow_heads(length, keys, width):
    check(**random_qkv(2, length, keys, 6, 3, width, 32), scale=-0.3, return_lse=True)


def test_short_sequences_with_padding_on_either_side_or_within():
    inputs, real = random_qkv(6, 20, 40, 2, 2, 32, 32), torch.ones(6, 40, dtype=torch.bool)
    real[0, 17:] = real[1, :39] = real[2, :3] = real[2, 30:] = real[3, 5] = real[4] = False
    inputs["k"][~real] = inputs["v"][~real] = torch.nan
    check(**inputs, key_mask=real)


@pytest.mark.parametrize("window", [(18, 29), (19, 28), (19, 29)])
def test_a_window_that_just_hides_a_key_of_a_short_sequence(window):
    check(**random_qkv(1, 20, 30, 2, 2, 16, 16), window=window)


@pytest.mark.parametrize("lengths", [[1, 0, 70, 5, 33] * 6, [300, 2, 256, 700]])
def test_short_packed_sequences(lengths):
    cu_seqlens = torch.tensor([0, *lengths]).cumsum(0)
    total = sum(lengths)
    check(**random_qkv(1, total, total, 4, 2, 32, 16), cu_seqlens=cu_seqlens)


def test_short_sequences_within_one_projection():
    q, k, v = torch.randn(3, 21, 3, 4, 32).unbind(2)
    check(q=q, k=k[:1].expand_as(k), v=v)


def test_any_strides():
    q = torch.randn(16, 2, 70, 2).permute(3, 2, 1, 0)
    k = torch.randn(1, 70, 1, 16).expand(2, 70, 2, 16)
    v = torch.randn(2, 140, 2, 32)[:, ::2, :, 1::2]
    check(q=q, k=k, v=v, mask=(torch.rand(70, 70) < 0.8).T)


def dropout_factors(batch, length, heads, rate):
    """With uniform weights and one-hot values, the output is the factor on each weight."""
    zeros = torch.zeros(batch, length, heads, 1)
    values = torch.eye(length)[None, :, None].expand(batch, -1, heads, -1)
    torch.manual_seed(7)
    return softmax_attention(zeros, zeros, values, dropout=rate).transpose(1, 2) * length


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_rate_and_independence(rate):
    factors = dropout_factors(2, 256, 2, rate)
    kept = (factors > 0).float()
    torch.testing.assert_close(factors, kept / (1 - rate))
    assert abs(kept.mean() - (1 - rate)) < 0.004
    centred = kept - kept.mean()
    for axis in range(4):
        assert abs((centred * centred.roll(1, axis)).mean() / centred.var()) < 0.012


@pytest.mark.parametrize("length", [2, 70])
def test_dropout_backward_replays_the_mask_of_the_portable_forward(length):
    with use_backend("portable"):
        dropped = dropout_factors(2, 70, 2, 0.3)[:, :, :length].gt(0).double() / 0.7

    def seeded(**arguments):
        torch.manual_seed(7)
        return softmax_attention(**arguments, dropout=0.3)

    oracle = partial(oracles.softmax_attention, dropped=dropped)
    oracles.assert_matches(seeded, oracle, **random_qkv(2, length, 70, 2, 1, 8, 8))


def test_dropout_differs_between_calls_and_can_drop_everything():
    inputs = random_qkv(1, 20, 20, 1, 1, 4, 4)
    first, second = (softmax_attention(**inputs, dropout=0.5) for _ in range(2))
    assert not torch.equal(first, second)
    assert not softmax_attention(**inputs, dropout=1.0).any()


@pytest.mark.parametrize("length", [1, 70])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_in_a_real_input_shows(name, length):
    inputs = random_qkv(1, length, 150, 1, 1, 16, 16)
    inputs[name][0, 0, 0, 3] = torch.nan
    assert softmax_attention(**inputs)[0, 0].isnan().any()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("groups", "listed"), [(3, 70), (90, 5)])
def test_gathered_keys(groups, listed, causal):
    membership = torch.randint(-1, groups + 1, (2, 4, 90))
    indices = torch.rand(2, 4, groups, 90).argsort(3)[..., :listed]
    indices[..., 1] = -1
    table = torch.zeros(2, 4, groups + 2, 91, dtype=torch.bool)
    table[:, :, 1:-1].scatter_(3, indices + 1, True)
    allowed = table[..., 1:].take_along_dim(membership[..., None] + 1, 2)

    def oracle(mask, **arguments):
        mask = (mask - 2 * torch.eye(90)).masked_fill(~allowed, -torch.inf)
        return oracles.softmax_attention(**arguments, mask=mask)

    oracles.assert_matches(
        partial(gathered_attention, groups=membership, indices=indices, self_bias=-2.0),
        oracle,
        **random_qkv(2, 90, 90, 4, 2, 16, 16),
        causal=causal,
        key_mask=torch.rand(2, 90) < 0.8,
        mask=torch.randn(90, 90),
    )


def test_weights_times_values_is_the_output():
    q, k, v = random_qkv(2, 9, 9, 2, 2, 4, 4).values()
    options = {"window": (2, 1), "key_mask": torch.rand(2, 9) < 0.4}
    averaged = torch.einsum("nhls,nshd->nlhd", softmax_weights(q, k, **options), v)
    torch.testing.assert_close(averaged, softmax_attention(q, k, v, **options))


SCORE_OPTIONS = {
    "softcap": 0.7,
    "sinks": torch.tensor([0.5, -torch.inf, 3.0, -1.0]),
    "alibi": torch.tensor([0.5, 0.25, 0.0, 0.01]),
    "return_lse": True,
}


@pytest.mark.parametrize("names", [*([x] for x in SCORE_OPTIONS), SCORE_OPTIONS], ids="+".join)
@pytest.mark.parametrize(
    ("sizes", "restrictions"),
    [
        ((2, 70, 80), {"causal": True, "offset": -3, "mask": torch.linspace(-2, 2, 80)[None]}),
        ((2, 90, 99), {"window": (5, 2), "offset": 19, "key_mask": torch.arange(99)[None] > 20}),
        ((1, 70, 70), {"cu_seqlens": torch.tensor([0, 1, 1, 40, 70])}),
        ((2, 2, 600), {"offset": 610}),
        ((2, 3, 0), {}),
    ],
)
def test_score_options(names, sizes, restrictions):
    check(**random_qkv(*sizes, 4, 2, 8, 5), **restrictions, **{x: SCORE_OPTIONS[x] for x in names})


@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.parametrize("softcap", [1e-30, 1e-3, 50, 1e6, 1e38])
def test_any_softcap(softcap, length):
    check(**random_qkv(1, length, 20, 2, 1, 8, 8), softcap=softcap)


@pytest.mark.parametrize("length", [1, 20])
def test_a_gradient_through_the_lse_alone(length):
    """The first query has one key, and so a weight of exactly 1."""

    def lse_of(function):
        return lambda **inputs: function(**inputs, causal=True, return_lse=True)[1].contiguous()

    pair = lse_of(softmax_attention), lse_of(oracles.softmax_attention)
    oracles.assert_matches(*pair, **random_qkv(2, length, 20, 2, 1, 4, 4))
