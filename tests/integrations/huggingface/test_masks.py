"""The structure that is read from transformers' mask functions."""

import pytest
import torch
from transformers import masking_utils as rules

from fast_transformers._accelerate.huggingface.masks import PatternMask, build_mask

SEQUENCES = torch.tensor([[0, 0, 0, 1, 2, 2, 2, 2], [0, 0, 0, 0, 0, 0, 1, 1]])
PACKED = rules.packed_sequence_mask_function(SEQUENCES)
PREFIX = rules.blockwise_overlay(torch.tensor([[-1, 0, 0, 0, -1, -1, -1, -1]] * 2))
STRUCTURED = {
    "causal": rules.causal_mask_function,
    "sliding": rules.sliding_window_causal_mask_function(3),
    "band": rules.sliding_window_bidirectional_mask_function(2),
    "chunks": rules.chunked_causal_mask_function(3, torch.tensor([0, 1])),
    "packed": rules.and_masks(rules.causal_mask_function, PACKED),
    "packed both ways": PACKED,
    "packed and sliding": rules.and_masks(rules.sliding_window_causal_mask_function(2), PACKED),
}
IRREGULAR = {
    "prefix": rules.or_masks(rules.causal_mask_function, PREFIX),
    "strided": lambda batch, head, i, j: (i - j) % 2 == 0,
    "empty rows": lambda batch, head, i, j: j < i,
}


def request(rule):
    sizes = {"batch_size": 2, "q_length": 8, "kv_length": 8}
    return sizes | {"mask_function": rule, "dtype": torch.float32, "allow_is_causal_skip": False}


@pytest.mark.parametrize("name", STRUCTURED)
def test_regular_masks_become_structure(name):
    pattern = build_mask(**request(STRUCTURED[name])).pattern
    allowed = pattern.matrix(8, 8, "cpu").expand(2, 1, 8, 8)
    assert torch.equal(allowed, rules.sdpa_mask(**request(STRUCTURED[name])))


@pytest.mark.parametrize("name", IRREGULAR)
def test_other_masks_stay_matrices(name):
    mask = build_mask(**request(IRREGULAR[name]))
    assert not isinstance(mask, PatternMask)
    assert torch.equal(mask == 0, rules.sdpa_mask(**request(IRREGULAR[name])))


def test_a_model_that_computes_with_the_mask_gets_the_real_one():
    arguments = request(rules.causal_mask_function) | {"attention_mask": SEQUENCES != 1}
    mask, expected = build_mask(**arguments), rules.eager_mask(**arguments)
    assert (mask.shape, mask.dtype, mask.dim()) == (expected.shape, expected.dtype, 4)
    assert torch.equal(mask[:, :, 2:] + 1, expected[:, :, 2:] + 1)
    assert torch.equal(torch.cat([mask, mask]), torch.cat([expected, expected]))
    assert torch.equal(mask.mT, expected.mT)


def test_a_causal_mask_with_padding_is_never_built():
    million = {"q_length": 10**6, "kv_length": 10**6, "attention_mask": torch.rand(2, 10**6) > 0.1}
    mask = build_mask(**request(rules.causal_mask_function) | million).contiguous()
    assert torch.equal(mask.pattern.key_mask, million["attention_mask"])
