"""A key that a mask hides has no say in what an approximate type chooses."""

import pytest
import torch
from torch.testing import assert_close

from fast_transformers._masks.pattern import visible
from fast_transformers.attention import (
    AttentionLayer,
    BlockSparseAttention,
    ExactTopKAttention,
    ReformerAttention,
)
from fast_transformers.functional import softmax_attention

LENGTH, BLOCKS = 60, (4, 5)
PLACES = torch.arange(LENGTH)
REAL = torch.stack([PLACES >= 21, (PLACES < 45) & (PLACES % 7 != 3)])
SPELLINGS = {
    "bool": lambda x: x,
    "inf": lambda x: torch.where(x, 0, -torch.inf),
    "min": lambda x: torch.where(x, 0, torch.finfo(torch.float32).min),
    "half min": lambda x: torch.where(x, 0, torch.finfo(torch.half).min).half(),
    "-1e4": lambda x: torch.where(x, 0, -1e4).bfloat16(),
}


def qkv(batch=2):
    return [torch.randn(batch, LENGTH, heads, 8, requires_grad=True) for heads in (4, 2, 2)]


def assert_same(found, expected, inputs):
    pairs = ((y, *torch.autograd.grad(y.square().sum(), inputs)) for y in (found, expected))
    assert_close(*pairs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", ["keys", "heads", "matrix", "matrix for heads", "2-D"])
def test_any_spelling_of_padding_is_a_key_mask(shape, causal, spelling, backend):
    inputs, real = qkv(), REAL[:1].expand(2, -1) if shape == "2-D" else REAL
    expected = softmax_attention(*inputs, key_mask=real, causal=causal, blocks=BLOCKS)
    mask = real[:1] if shape == "2-D" else real[:, None, None]
    if "heads" in shape:
        mask = mask.expand(-1, 4, -1, -1)
    if "matrix" in shape:
        mask = mask.expand(-1, -1, LENGTH, -1)
        mask, causal = mask.tril() if causal else mask, False
    found = softmax_attention(*inputs, mask=SPELLINGS[spelling](mask), causal=causal, blocks=BLOCKS)
    assert_same(found[real], expected[real], inputs)


@pytest.mark.parametrize("spelling", ["bool", "inf", "min"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("layout", ["both", "other queries", "only queries", "one row", "packed"])
def test_padded_queries_get_zeros_and_change_no_other(layout, causal, spelling, backend):
    real = {"only queries": REAL | True, "one row": REAL[1:], "packed": REAL[:1]}.get(layout, REAL)
    asking = REAL.flip(0) if "queries" in layout else real
    inputs, options = qkv(len(real)), {"key_mask": real, "causal": causal, "blocks": BLOCKS}
    mask = real[:, None, None] & asking[:, None, :, None]
    if layout == "packed":
        mask = mask & ((PLACES < 50) == (PLACES < 50)[:, None])
        options["cu_seqlens"] = torch.tensor([0, 50, LENGTH])
    expected = softmax_attention(*inputs, **options) * asking[..., None, None]
    mask = SPELLINGS[spelling](mask.tril() if causal else mask)
    assert_same(softmax_attention(*inputs, mask=mask, blocks=BLOCKS), expected, inputs)


def test_each_head_may_hide_its_own_keys(backend):
    q, k, v = inputs = qkv()
    allowed, options = torch.rand(1, 4, 1, LENGTH) > 0.3, {"blocks": BLOCKS}
    heads = [
        softmax_attention(
            *(x[:, :, [i]] for x, i in ((q, h), (k, h // 2), (v, h // 2))),
            key_mask=REAL & allowed[:, h, 0],
            **options,
        )
        for h in range(4)
    ]
    found = softmax_attention(*inputs, mask=allowed, key_mask=REAL, **options)
    assert_same(found, torch.cat(heads, 2), inputs)


@pytest.mark.parametrize("spelling", ["bool", "min"])
@pytest.mark.parametrize("causal", [False, True])
def test_a_block_diagonal_mask_is_packing(causal, spelling, backend):
    inputs, options = qkv(1), {"causal": causal, "blocks": BLOCKS}
    mask = SPELLINGS[spelling]((PLACES < 27) == (PLACES < 27)[:, None])
    expected = softmax_attention(*inputs, cu_seqlens=torch.tensor([0, 27, LENGTH]), **options)
    assert_same(softmax_attention(*inputs, mask=mask, **options), expected, inputs)


def test_what_cannot_be_kept_out_of_the_choice_is_refused():
    distance = (PLACES - PLACES[:, None]).abs()
    packed = (PLACES < 27) == (PLACES < 27)[:, None]
    for mask in distance < 30, distance % 2 == 0, -distance.float(), packed:
        with pytest.raises(ValueError, match="differs between queries"):
            softmax_attention(*qkv(), mask=mask, blocks=BLOCKS)
    with pytest.raises(ValueError, match="differs between queries"):
        softmax_attention(*qkv(), mask=(distance < 9) & REAL[:, None, :, None], blocks=BLOCKS)


def test_a_bias_on_the_keys_that_stay_is_applied_and_learns(backend):
    inputs, bias = qkv(), torch.randn(2, 1, 1, LENGTH, requires_grad=True)
    found = softmax_attention(*inputs, mask=bias.where(REAL[:, None, None], -1e9), blocks=BLOCKS)
    expected = softmax_attention(*inputs, mask=bias, key_mask=REAL, blocks=BLOCKS)
    assert_same(found, expected, [*inputs, bias])


def test_a_steep_slope_hides_nothing():
    assert visible(torch.arange(-40_000.0, 1) / 2).all()


@pytest.mark.parametrize("spelling", ["bool", "inf", "min"])
@pytest.mark.parametrize("rows", [1, LENGTH])
@pytest.mark.parametrize(
    ("attention", "causal"),
    [
        (BlockSparseAttention(*BLOCKS), False),
        (BlockSparseAttention(*BLOCKS), True),
        (ExactTopKAttention(5), False),
        (ReformerAttention(4), False),
    ],
)
@torch.no_grad()
def test_hidden_tokens_reach_no_real_one(attention, causal, rows, spelling, backend):
    layer, x = AttentionLayer(attention, 16, 2, causal=causal).eval(), torch.randn(2, LENGTH, 16)
    mask, outputs = SPELLINGS[spelling](REAL[:, None].expand(-1, rows, -1)), []
    for given in x, x.where(REAL[..., None], 5 * torch.randn_like(x)):
        torch.manual_seed(0)
        outputs.append(layer(given, given, given, mask)[REAL])
    assert_close(*outputs)


def test_a_mask_of_keys_compiles():
    inputs, mask = qkv(), SPELLINGS["min"](REAL[:, None, None])
    compiled = torch.compile(softmax_attention, backend="eager", fullgraph=True)
    expected = softmax_attention(*inputs, key_mask=REAL, blocks=BLOCKS)
    assert_same(compiled(*inputs, mask=mask, blocks=BLOCKS), expected, inputs)
