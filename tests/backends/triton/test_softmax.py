from functools import partial

import oracles
import pytest
import torch
from backends.triton.cases import assert_matches, moved
from oracles import random_qkv

from fast_transformers import use_backend
from fast_transformers.functional import softmax_attention


def check(device, **arguments):
    assert_matches(device, softmax_attention, oracles.softmax_attention, **arguments)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1, 1, 1, 1),
        (1, 33, 31, 4, 2, 25, 7),
        (1, 20, 20, 1, 1, 256, 130),
        (0, 5, 5, 2, 2, 4, 4),
        (2, 0, 5, 2, 2, 4, 4),
        (2, 5, 0, 2, 2, 4, 4),
    ],
)
def test_sizes(device, sizes):
    check(device, **random_qkv(*sizes), scale=0.2)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"causal": True, "offset": -40},
        {"window": (0, 0), "offset": 1},
        {"window": (5, 33), "offset": 20},
        {"window": (32, 9), "causal": True},
        {"window": (10**30, 3)},
        {"window": (3, 3), "offset": 10**30},
    ],
    ids=str,
)
def test_windows(device, options):
    check(device, **random_qkv(1, 45, 70, 1, 1, 8, 8), **options)


SCORES = {
    "softcap": {"softcap": 0.7},
    "huge softcap": {"softcap": 1e200},
    "alibi": {"alibi": torch.tensor([0.5, 0.02])},
    "sinks": {"sinks": torch.tensor([1.5, -torch.inf])},
    "lse": {"return_lse": True},
}
ALL_SCORES = SCORES["softcap"] | SCORES["alibi"] | SCORES["sinks"] | SCORES["lse"]


@pytest.mark.parametrize("name", SCORES)
def test_score_options(device, name):
    """The first two queries have no key, and the third has one."""
    check(device, **random_qkv(1, 9, 9, 2, 1, 8, 8), causal=True, offset=-2, **SCORES[name])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_all_score_options_over_several_tiles(device, dtype):
    inputs, key_mask = random_qkv(1, 20, 70, 2, 1, 8, 8, dtype), torch.rand(1, 70) < 0.8
    inputs["k"][~key_mask] = inputs["v"][~key_mask] = torch.nan
    check(device, **inputs, key_mask=key_mask, window=(60, 3), offset=50, **ALL_SCORES)


def test_a_loss_on_the_lse_alone(device):
    def lse_of(function):
        return lambda **inputs: function(**inputs, causal=True, return_lse=True)[1].contiguous()

    functions = lse_of(softmax_attention), lse_of(oracles.softmax_attention)
    assert_matches(device, *functions, **random_qkv(1, 9, 9, 1, 1, 8, 8))


def test_float16(device):
    check(device, **random_qkv(1, 20, 70, 1, 1, 25, 80, torch.float16), causal=True, offset=50)


@pytest.mark.parametrize("length", [1, 33])
def test_padding_is_never_read(device, length):
    inputs = random_qkv(3, length, 70, 1, 1, 8, 8)
    key_mask = torch.rand(3, 70) < 0.6
    key_mask[1, :50] = key_mask[2] = False
    inputs["k"][~key_mask] = inputs["v"][~key_mask] = torch.nan
    check(device, **inputs, key_mask=key_mask, causal=True, offset=37)


@pytest.mark.parametrize("options", [{}, {"window": (3, 9)}], ids=str)
def test_packed_sequences(device, options):
    cu_seqlens = torch.tensor([0, 1, 1, 40, 45])
    check(device, **random_qkv(1, 45, 45, 1, 1, 8, 8), cu_seqlens=cu_seqlens, **options)


def test_any_strides(device):
    q = torch.randn(8, 2, 9, 2).permute(3, 2, 1, 0)
    k = torch.randn(1, 9, 1, 8).expand(2, 9, 2, 8)
    v = torch.randn(2, 2, 20, 16).transpose(1, 2)[:, 1:19:2, :, 3:11]
    check(device, q=q, k=k, v=v, key_mask=torch.rand(1, 9) < 0.7)


@pytest.mark.parametrize("rate", [0.3, 1.0])
def test_dropout_draws_the_bits_of_the_portable_back_end(device, rate):
    inputs = moved(random_qkv(2, 9, 40, 2, 1, 8, 8), device)

    def results():
        torch.manual_seed(7)
        return oracles.evaluate(partial(softmax_attention, dropout=rate), inputs)

    with use_backend("portable"):
        expected = results()
    torch.testing.assert_close(results(), expected)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_in_a_real_input_shows(device, name):
    inputs = random_qkv(1, 2, 40, 1, 1, 8, 8)
    inputs[name][0, 0, 0, 3] = torch.nan
    assert softmax_attention(**moved(inputs, device))[0, 0].isnan().any()
