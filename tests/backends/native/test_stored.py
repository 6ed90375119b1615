"""Attention over stored keys, against attention over the same keys gathered and joined."""

import pytest
import torch
from backends.native.harness import BUILDS, running_on
from torch.testing import assert_close

from fast_transformers.functional import softmax_attention
from fast_transformers.functional.stored import stored_attention

N, H, G, FIRST_HEAD = 5, 6, 2, 4
HEADS = range(FIRST_HEAD, FIRST_HEAD + G)
OPTIONS = {
    "plain": dict,
    "window": lambda: {"window": (9, 0)},
    "bias": lambda: {"distance_bias": torch.randn(H, 15), "scale": 1.0},
    "capped": lambda: {"softcap": 2.0, "scale": 1.5, "alibi": torch.rand(H)},
}


@pytest.fixture(autouse=True, params=BUILDS)
def instruction_set(request):
    with running_on(request.param):
        yield


def stored(past, count, width, dtype):
    """A store with room behind it, in which all that must not be read is NaN."""
    buffer = torch.full((10, N, past + count + 3, width), torch.nan).to(dtype).permute(1, 2, 0, 3)
    buffer[:, :past, FIRST_HEAD : FIRST_HEAD + 2 * G] = torch.randn(N, past, 2 * G, width)
    return buffer, buffer[:, : past + count]


def assert_near(found, expected):
    bound = 2e-5 if found.dtype is torch.float32 else 4e-2
    assert_close(found.double(), expected, atol=bound, rtol=bound)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(
    ("past", "listed", "count", "width", "dtype"),
    [
        (0, 0, 1, 16, torch.float32),
        (0, 0, 70, 32, torch.bfloat16),
        (30, 0, 20, 10, torch.float32),
        (7, 7, 1, 64, torch.float32),
        (70, 65, 3, 10, torch.float32),
        (70, 1, 11, 32, torch.bfloat16),
        (600, 590, 1, 16, torch.float16),
    ],
)
def test_beams_read_their_owners_keys(name, past, listed, count, width, dtype):
    options = OPTIONS[name]()
    buffer, store = stored(past, count, width, dtype)
    q, k, v = (torch.randn(N, count, heads, width).to(dtype) for heads in (H, G, G))
    owners = torch.arange(N)[:, None].repeat(1, past)
    owners[:, :listed] = torch.randint(N, (N, listed))
    real = torch.rand(N, past + count) > 0.2 if name != "plain" else None
    before = buffer.clone()
    old = store[owners, torch.arange(past), FIRST_HEAD : FIRST_HEAD + 2 * G].chunk(2, 2)
    keys, values = (torch.cat(pair, 1).double() for pair in zip(old, (k, v), strict=True))

    owners = owners[:, :listed] if listed else None
    options |= {"key_mask": real, "causal": True}
    found = stored_attention(q, (k, v), store, HEADS, owners=owners, **options)

    with running_on("portable"):
        assert_near(found, softmax_attention(q.double(), keys, values, offset=past, **options))
    before[:, past : past + count, FIRST_HEAD : FIRST_HEAD + 2 * G] = torch.cat([k, v], 2)
    assert_close(buffer, before, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("beams", "queries"), [(1, 1), (5, 1), (12, 1), (2, 3), (3, 40)])
def test_the_beams_of_a_text_read_one_memory(beams, queries):
    buffer, store = stored(90, 0, 16, torch.float32)
    q = torch.randn(N * beams, H, queries, 16).transpose(1, 2)
    real, before = torch.rand(N, 90) > 0.3, buffer.clone()
    found = stored_attention(q, None, store, HEADS, key_mask=real)
    store, real = (x.repeat_interleave(beams, 0) for x in (store, real))
    keys, values = store[:, :, FIRST_HEAD : FIRST_HEAD + 2 * G].double().chunk(2, 2)
    with running_on("portable"):
        assert_near(found, softmax_attention(q.double(), keys, values, key_mask=real))
    assert_close(buffer, before, atol=0, rtol=0, equal_nan=True)


def test_a_nan_stays_with_the_beams_and_the_queries_that_may_see_it():
    _, store = stored(6, 3, 16, torch.float32)
    store[1, 3, FIRST_HEAD + G : FIRST_HEAD + 2 * G] = torch.nan
    q, k, v = (torch.randn(N, 3, heads, 16) for heads in (H, G, G))
    owners = torch.tensor([1, 0, 1, 3, 4])[:, None].expand(N, 6)
    found = stored_attention(q, (k, v), store, HEADS, owners=owners, causal=True, window=(3, 0))
    expected = torch.zeros(N, 3, dtype=torch.bool)
    expected[[0, 2], 0] = True
    assert torch.equal(found.isnan().flatten(2).any(2), expected)


def test_keys_of_another_dtype_are_refused():
    _, store = stored(2, 1, 16, torch.bfloat16)
    q, k, v = (torch.randn(N, 1, heads, 16) for heads in (H, G, G))
    with pytest.raises(ValueError, match="bfloat16"):
        stored_attention(q, (k, v), store, HEADS, causal=True)
