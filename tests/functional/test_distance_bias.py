"""`distance_bias` is the dense bias that its formula gives, with every other option."""

from functools import partial

import oracles
import pytest
import torch
from oracles import random_qkv

from fast_transformers.functional import softmax_attention

pytestmark = pytest.mark.usefixtures("kernels")


def dense(q, k, v, table, offset=0, mask=None, **options):
    radius = table.shape[1] // 2
    places = [
        [radius + max(-radius, min(j - i - offset, radius)) for j in range(k.shape[1])]
        for i in range(q.shape[1])
    ]
    bias = table[None, :, torch.tensor(places)].to(q.dtype)
    if mask is not None:
        bias = bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    return oracles.softmax_attention(q, k, v, offset=offset, mask=bias, **options)


def check(length, keys, batch=2, radius=9, dtype=torch.float32, **options):
    table = torch.randn(2 * radius + 1, 4).T
    ours = partial(softmax_attention, distance_bias=table)
    inputs = random_qkv(batch, length, keys, 4, 2, 16, 8, dtype)
    oracles.assert_matches(ours, partial(dense, table=table), **inputs, **options)


@pytest.mark.parametrize("length", [1, 5, 70])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"radius": 0},
        {"radius": 200, "offset": -20},
        {"offset": 10**10},
        {"causal": True, "offset": 60},
        {"window": (37, 5), "offset": 21},
        {"softcap": 2.0, "scale": 1.0},
        {"dtype": torch.bfloat16},
    ],
    ids=str,
)
def test_it_is_the_dense_bias(length, options):
    check(length, 130, **options)


@pytest.mark.parametrize("length", [2, 70])
def test_masks_change_no_distance(length):
    check(length, 90, key_mask=torch.rand(2, 90) < 0.6, offset=7)
    check(length, 90, mask=torch.rand(length, 90) < 0.6)
    check(length, 90, mask=torch.randn(2, 1, length, 90))


def test_packed_sequences_each_have_it():
    check(100, 100, batch=1, cu_seqlens=torch.tensor([0, 3, 3, 80, 100]))


def test_the_table_gets_its_gradient():
    def ours(table, **arguments):
        return softmax_attention(distance_bias=table, **arguments)

    inputs = random_qkv(2, 20, 30, 4, 2, 8, 8) | {"table": torch.randn(4, 11)}
    oracles.assert_matches(ours, dense, **inputs, offset=4, mask=torch.rand(20, 30) < 0.8)


@pytest.mark.parametrize("shape", [(4, 6), (3, 5), (5,)])
def test_a_table_of_another_shape_is_refused(shape):
    with pytest.raises(ValueError, match=r"distance_bias is .* \(H, 2R \+ 1\)"):
        softmax_attention(**random_qkv(1, 3, 3, 4, 2, 8, 8), distance_bias=torch.zeros(shape))
