"""Tiles that a mask lets the kernels skip, and threads that take turns at the same gradients."""

from functools import partial

import oracles
import pytest
import torch
from backends.native.harness import BUILDS, spying
from oracles import random_qkv

from fast_transformers.functional import softmax_attention

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.parametrize("kernels", BUILDS, indirect=True),
]
check = partial(oracles.assert_matches, softmax_attention, oracles.softmax_attention)


def block_mask(*leading, length, keys, size):
    blocks = torch.rand(*leading, -(-length // size), -(-keys // size)) < 0.4
    return blocks.repeat_interleave(size, -1).repeat_interleave(size, -2)[..., :length, :keys]


@pytest.mark.parametrize("kind", ["bool", "float", "transposed"])
@pytest.mark.parametrize(("leading", "size"), [((), 64), ((2, 1), 128), ((1, 2), 100)])
def test_block_sparse_masks(leading, size, kind):
    mask = block_mask(*leading, length=270, keys=330, size=size)
    mask[..., 127, 191] ^= True  # The last entry of a cell is its only exception.
    if kind == "float":
        mask = mask.float().log()
        mask[..., 255, 63] = 2
    if kind == "transposed":
        mask = mask.mT.contiguous().mT
    inputs = random_qkv(2, 270, 330, 2, 1, 8, 8)
    check(**inputs, mask=mask)
    check(**inputs, mask=mask, window=(150, 40), key_mask=torch.arange(330)[None] > 10)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"window": (70, 20)},
        {"cu_seqlens": [0, 5, 200, 201, 400]},
        {"mask": (400, 400)},
        {"mask": (1, 4, 1, 400)},
        {"mask": (400, 1), "sinks": (4,)},
    ],
    ids=str,
)
def test_more_threads_than_key_heads(options, threads):
    made = {tuple: torch.randn, list: torch.tensor}
    batch = 1 if "cu_seqlens" in options else 2
    arguments = random_qkv(batch, 400, 400, 4, 1, 8, 8) | {
        name: x if name in ("causal", "window") else made[type(x)](x) for name, x in options.items()
    }
    threads(5)
    check(**arguments)
    first, second = (oracles.evaluate(softmax_attention, arguments) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_shared_mask_has_one_gradient_for_all_threads(threads):
    threads(6)
    mask = torch.randn(200, 200, requires_grad=True)
    loss = softmax_attention(**random_qkv(2, 200, 200, 2, 2, 8, 8), mask=mask).sum()
    seen = {}
    with spying(lambda _, fields: seen.update(fields)):
        loss.backward()
    assert seen["d_mask"].untyped_storage().nbytes() == mask.nbytes
