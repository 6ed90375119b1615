"""What a GPU sends to torch's fused attention, tried on the CPU's fused kernel."""

from unittest.mock import Mock

import oracles
import pytest
import torch
from backends.native import isolation
from oracles import random_qkv

from fast_transformers import _operators
from fast_transformers.functional import fused, softmax_attention

REAL = isolation.real_tokens(70) & torch.tensor([[False], [True], [True]])
PAIRS = torch.arange(3 * 4 * 70 * 70).view(3, 4, 70, 70).float().sin()
PAIRS[:, :, 5] = PAIRS[..., 9] = -2


@pytest.fixture
def sdpa(like_a_gpu, monkeypatch):
    """Fails a call that goes elsewhere, or that leans on how torch treats a row without keys."""

    def strict(q, k, v, mask, **options):
        if mask is not None:
            assert not options["is_causal"] and not options["enable_gqa"]
            assert mask.dtype in (torch.bool, q.dtype) and mask.stride(3) == 1
            assert (mask if mask.dtype == torch.bool else mask > -1e4).any(3).all()
        assert q.shape[3] % 8 == v.shape[3] % 8 == 0
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)

    monkeypatch.setattr(_operators, "softmax", Mock(side_effect=AssertionError("not fused")))
    monkeypatch.setattr(fused, "scaled_dot_product_attention", spy := Mock(side_effect=strict))
    return spy


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("length", "options"),
    [
        (70, {}),
        (70, {"causal": True}),
        (50, {"causal": True}),
        (90, {"causal": True}),
        (1, {"causal": True, "offset": 69}),
        (20, {"causal": True, "offset": -4}),
        (70, {"window": (5, 2)}),
        (70, {"mask": PAIRS > 0, "causal": True}),
        (70, {"mask": PAIRS[:, :1, :, :1] > 0}),
        (70, {"mask": (100 + PAIRS).masked_fill(PAIRS < -0.5, -torch.inf)}),
    ],
)
def test_against_the_oracle(sdpa, length, options, padded, dtype):
    inputs = random_qkv(3, length, 70, 4, 2, 12, 12, dtype)
    if padded:
        inputs["k"][~REAL] = inputs["v"][~REAL] = torch.nan
        inputs["key_mask"] = REAL
    oracles.assert_matches(softmax_attention, oracles.softmax_attention, **inputs, **options)
    assert sdpa.call_count == 1


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (3, 9)}])
def test_packed_sequences_go_in_a_batch_per_length(sdpa, options):
    cu_seqlens = torch.tensor([0, 1, 1, 70, 75, 79, 150])
    inputs = random_qkv(1, 150, 150, 2, 1, 8, 5) | options
    oracles.assert_matches(
        softmax_attention, oracles.softmax_attention, **inputs, cu_seqlens=cu_seqlens
    )
    assert sdpa.call_count == 3


@pytest.mark.parametrize("rule", isolation.SOFTMAX_RULES)
def test_nothing_leaks(sdpa, rule):
    isolation.check_padding(rule, 70, torch.float32)
    isolation.check_samples(rule, 20, torch.float32)
    isolation.check_packing(rule, [3, 1, 70, 2, 0, 67], torch.float32)


def test_nan_in_a_real_query_shows(sdpa):
    q, k, v = random_qkv(1, 20, 20, 1, 1, 8, 8).values()
    q[0, 3, 0, 0] = torch.nan
    rows = softmax_attention(q, k.requires_grad_(), v).isnan().all(3)
    assert rows.flatten().nonzero().tolist() == [[3]]


def test_a_query_without_keys_gives_zeros_whatever_it_holds(sdpa):
    real = torch.arange(20)[None] > 4
    x = torch.randn(1, 20, 1, 8).masked_fill(~real[..., None, None], torch.nan).requires_grad_()
    y = softmax_attention(x, x, x, causal=True, key_mask=real)
    assert not y[~real].any() and torch.autograd.grad(y.sum(), x)[0].isfinite().all()


def test_a_row_of_huge_finite_mask_values_is_uniform(sdpa):
    q, k, v = random_qkv(1, 20, 20, 1, 1, 8, 8).values()
    mask = torch.full((20, 20), torch.finfo(torch.float32).min)
    y = softmax_attention(q, k, v.requires_grad_(), mask=mask)
    torch.testing.assert_close(y, v.mean(1, keepdim=True).expand_as(y))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), v)[0], torch.ones_like(v))


def test_a_long_padded_causal_call_needs_no_mask(monkeypatch):
    spy = Mock(side_effect=fused.scaled_dot_product_attention)
    monkeypatch.setattr(fused, "scaled_dot_product_attention", spy)
    x = torch.empty(2, 16384, 16, 128, dtype=torch.bfloat16, device="meta")
    real = x.new_empty(2, 16384, dtype=torch.bool)
    softmax_attention(x, x[:, :, :4], x[:, :, :4], causal=True, key_mask=real, dropout=0.1)
    (_, k, _, mask), options = spy.call_args
    assert mask is None and k.shape[1] == 4 and options["is_causal"] and options["dropout_p"] == 0.1
    # These would need an L×S mask, or the L×S gradient of a small one.
    softmax_attention(x, x, x, causal=True, offset=3)
    softmax_attention(x, x, x, mask=x.new_empty(1, 16384, requires_grad=True))
    assert spy.call_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"causal": True}, {"window": (5, 2)}], ids=str)
def test_it_compiles_into_one_graph(like_a_gpu, options):
    def attend(q, k, v):
        return softmax_attention(q, k, v, key_mask=REAL, **options)

    inputs = random_qkv(3, 70, 70, 4, 2, 8, 8)
    compiled = torch.compile(attend, backend="eager", fullgraph=True)
    torch.testing.assert_close(oracles.evaluate(compiled, inputs), oracles.evaluate(attend, inputs))
