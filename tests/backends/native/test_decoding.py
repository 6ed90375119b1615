"""A few queries against a cache, which has a kernel of its own."""

from functools import partial

import oracles
import pytest
import torch
from backends.native.drawing import DTYPES
from backends.native.harness import BUILDS
from oracles import random_qkv

from fast_transformers.functional import softmax_attention

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.parametrize("kernels", BUILDS, indirect=True),
]
check = partial(oracles.assert_matches, softmax_attention, oracles.softmax_attention)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("length", "group", "width", "value_width"),
    [
        (1, 1, 32, 160),
        (1, 2, 96, 32),
        (1, 3, 64, 20),
        (1, 5, 24, 64),
        (2, 3, 32, 96),
        (8, 5, 7, 32),
    ],
)
def test_groups_of_any_size_on_a_cache_in_pieces(length, group, width, value_width, dtype):
    inputs = random_qkv(2, length, 801, 2 * group, 2, width, value_width, dtype)
    check(**inputs, causal=True, offset=801 - length)


def test_pieces_that_are_empty_or_far_below_the_others():
    inputs = random_qkv(3, 2, 1100, 4, 1, 16, 16)
    key_mask = torch.ones(3, 1100, dtype=torch.bool)
    key_mask[0, :700] = key_mask[1, 90:] = key_mask[2] = False
    inputs["k"][~key_mask] = inputs["v"][~key_mask] = torch.nan
    mask = torch.zeros(1, 1100).index_fill(1, torch.arange(600, 900), -200)
    check(**inputs, key_mask=key_mask, mask=mask, sinks=torch.randn(4), return_lse=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_neither_threads_nor_other_samples_change_a_bit(dtype, threads):
    inputs = random_qkv(2, 1, 5000, 8, 2, 32, 32, dtype)
    threads(1)
    alone = softmax_attention(**{name: x[:1] for name, x in inputs.items()})
    for count in 2, 5:
        threads(count)
        assert torch.equal(softmax_attention(**inputs)[:1], alone)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_nan_reaches_only_the_heads_and_queries_that_see_it(name, dtype):
    inputs = random_qkv(1, 3, 600, 2, 1, 32, 32, dtype)
    mask = torch.ones(1, 2, 1, 600, dtype=torch.bool)
    mask[0, 0, 0, 598] = False
    attend = partial(softmax_attention, causal=True, offset=597, mask=mask)
    expected = attend(**inputs)
    expected[0, 1:, 1] = inputs[name][0, 598] = torch.nan
    torch.testing.assert_close(attend(**inputs), expected, rtol=0, atol=0, equal_nan=True)
