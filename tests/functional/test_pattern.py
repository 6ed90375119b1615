"""Finding structure in a mask's values."""

import random

import pytest
import torch

from fast_transformers._masks import pattern
from fast_transformers._masks.pattern import Pattern, as_bools, find_pattern, split_mask

INDEX = torch.arange(8)
REAL = torch.stack([INDEX >= 2, INDEX < 7])
STARTS = torch.stack([(INDEX == 0) | (INDEX == 4), INDEX == 0])


def by_loops(p, batch, queries, keys):
    def allows(n, i, j):
        left, right = p.window or (99, 99)
        low, high = sorted((i, j))
        return (
            -left <= j - i - p.offset <= (0 if p.causal else right)
            and (p.key_mask is None or bool(p.key_mask[n, j]))
            and (p.starts is None or not any(p.starts[n].tolist()[low + 1 : high + 1]))
        )

    rows = [[[allows(n, i, j) for j in range(keys)] for i in range(queries)] for n in range(batch)]
    return torch.tensor(rows)[:, None]


def listed(p):
    return [x.tolist() if isinstance(x, torch.Tensor) else x for x in p]


@pytest.mark.parametrize("starts", [None, STARTS], ids=["whole", "packed"])
@pytest.mark.parametrize("key_mask", [None, REAL], ids=["real", "padded"])
@pytest.mark.parametrize(
    ("causal", "window"), [(False, None), (True, None), (True, (2, 0)), (False, (1, 2))]
)
def test_each_part_is_found(monkeypatch, causal, window, key_mask, starts):
    monkeypatch.setattr(pattern, "_BLOCK", 3)
    given = Pattern(causal, 0, window, key_mask, starts)
    mask = by_loops(given, 2, 8, 8)
    assert listed(find_pattern(mask)) == listed(given)
    assert (find_pattern(mask, bands=False) is None) == (window is not None or starts is not None)
    assert (find_pattern(mask, padding=False) is None) == (key_mask is not None)


@pytest.mark.parametrize("queries", [1, 3])
def test_the_offset_in_a_partly_written_cache_is_found(queries):
    found = find_pattern(by_loops(Pattern(True, 4, key_mask=REAL), 2, queries, 8), None)
    assert (found.causal, found.offset, found.window) == (True, 4, None)
    assert find_pattern(torch.ones(1, 1, 3, 8, dtype=torch.bool), None) is None


def test_what_is_found_gives_back_the_mask():
    draw, found = random.Random(0), 0
    for _ in range(400):
        queries = draw.randint(1, 6)
        keys = draw.choice([queries, draw.randint(1, 7)])
        offset = draw.choice([0, 0, keys - queries])
        packs = offset == 0 and queries == keys and draw.random() < 0.5
        given = Pattern(
            draw.random() < 0.5,
            offset,
            draw.choice([None, (draw.randrange(3), draw.randrange(3))]),
            draw.choice([None, torch.rand(2, keys) < 0.7]),
            torch.rand(2, queries) < 0.3 if packs else None,
        )
        mask = by_loops(given, 2, queries, keys)
        assert torch.equal(given.matrix(queries, keys, "cpu").expand_as(mask), mask)
        if draw.random() < 0.5:
            mask.view(-1)[draw.randrange(mask.numel())] ^= True
        for place in offset, None:
            if (p := find_pattern(mask, place, padding=draw.random() < 0.7)) is not None:
                assert torch.equal(by_loops(p, 2, queries, keys), mask)
                found += 1
    assert found > 200


def test_only_a_mask_that_blocks_becomes_bool():
    additive = REAL.float().log()[:, None, None]
    assert torch.equal(split_mask(additive, 8)[0], REAL)
    finite = additive.clamp(min=-1e9)
    assert split_mask(finite, 8)[1] is finite
    assert torch.equal(as_bools(finite, -1e9)[:, 0, 0], REAL)
    assert split_mask(additive.requires_grad_(), 8)[1] is additive
