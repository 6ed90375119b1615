"""Our scaled_dot_product_attention beside torch's."""

import random

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs

from fast_transformers import use_backend
from fast_transformers.functional import scaled_dot_product_attention as ours

TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def strided(rng, shape, dtype):
    """A random tensor with its axes in any order, perhaps with gaps."""
    order = rng.sample(range(len(shape)), len(shape))
    if rng.random() < 0.7:
        order = sorted(order, key=lambda axis: axis == len(shape) - 1)
    step = rng.choice([1, 1, 1, 2])
    stored = [shape[axis] for axis in order]
    x = torch.randn(*stored[:-1], stored[-1] * step).to(dtype)[..., ::step]
    return x.permute([order.index(axis) for axis in range(len(shape))])


def draw_mask(rng, full, dtype):
    shape = [rng.choice([1, size, size]) for size in full][rng.randrange(len(full) - 1) :]
    allowed = torch.rand(shape) < rng.choice([0.1, 0.7])  # Some rows have no key.
    kind = rng.choice(["bool", "blocking", "bias", "learnt"])
    if kind != "bool":
        values = torch.randn(shape) * (kind != "blocking")
        allowed = values.where(allowed, -torch.inf).to(dtype)
    mask = allowed.expand(full) if rng.random() < 0.3 else allowed
    return mask.requires_grad_() if kind == "learnt" else mask


def draw_call(rng, dtypes):
    dtype, rank = rng.choice(dtypes), rng.choice([2, 3, 4, 4, 4, 5, 6])
    length, keys = (rng.choice([1, 2, 7, 17, 70]) for _ in range(2))
    width = rng.choice([1, 5, 16])
    leading = [rng.choice([1, 2, 3]) for _ in range(rank - 2)]
    others, options = [list(leading), list(leading)], {}
    if leading and rng.random() < 0.3:
        leading[-1], options["enable_gqa"] = 6, True
        others[0][-1] = rng.choice([1, 2, 3, 6])
        others[1][-1] = rng.choice([others[0][-1], 2])
    elif leading and rng.random() < 0.4:
        others = [[rng.choice([1, n]) for n in leading][rng.randrange(rank - 1) :] for _ in "kv"]
    ends = (length, width), (keys, width), (keys, rng.choice([width, width, 3]))
    parts = zip((leading, *others), ends, strict=True)
    tensors = [strided(rng, (*start, *end), dtype).requires_grad_() for start, end in parts]
    if rng.random() < 0.6:
        tensors.append(draw_mask(rng, (*leading, length, keys), dtype))
    elif rng.random() < 0.6:
        options["is_causal"] = True
    return tensors, options | {"scale": rng.choice([None, 0.3])}


def with_gradients(function, tensors, options, cotangent):
    y = function(*tensors, **options)
    learnt = [x for x in tensors if x.requires_grad]
    return y, *torch.autograd.grad(y, learnt, cotangent.to(y.dtype))


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_match_torch(backend, seed):
    rng = random.Random(seed)
    dtypes = [x for x in TOLERANCE if backend == "portable" or x != torch.float64]
    for _ in range(50):
        tensors, options = draw_call(rng, dtypes)
        case = [(tuple(x.shape), x.stride(), x.dtype) for x in tensors], options
        wide = [
            x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
            for x in tensors
        ]
        stock = theirs(*tensors, **options)
        cotangent = torch.randn_like(stock)
        found = with_gradients(ours, tensors, options, cotangent)
        assert (found[0].dtype, found[0].shape) == (stock.dtype, stock.shape), case
        assert found[0].is_contiguous() or not stock.is_contiguous(), case
        for got, want in zip(found, with_gradients(theirs, wide, options, cotangent), strict=True):
            assert (got - want).abs().max() <= TOLERANCE[got.dtype] * (1 + want.abs().max()), case


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 2, 0, 3)])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_the_output_can_be_viewed_like_torchs(order, dropout):
    x = torch.randn(2, 3, 4, 8).permute(order)
    assert ours(x, x, x, None, dropout).stride() == theirs(x, x, x, None, dropout).stride()


def test_queries_broadcast_too():
    q, k, v = torch.randn(5, 8), torch.randn(2, 1, 7, 8), torch.randn(3, 7, 4)
    torch.testing.assert_close(ours(q, k, v), theirs(q, k, v))


@pytest.mark.filterwarnings("ignore:Lower right")
@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize(("length", "keys"), [(3, 9), (9, 9), (9, 3)])
def test_causal_biases(backend, bias, length, keys):
    q, k, v = (torch.randn(2, 2, n, 8) for n in (length, keys, keys))
    mask = bias(length, keys)
    torch.testing.assert_close(ours(q, k, v, mask), theirs(q, k, v, mask))


def test_a_mask_and_causality_combine_as_in_torchs_fused_kernel():
    x, mask = torch.randn(2, 2, 9, 8), torch.rand(9, 9) < 0.7
    torch.testing.assert_close(ours(x, x, x, mask, is_causal=True), theirs(x, x, x, mask.tril()))


def test_the_lowest_float_blocks_unless_it_fills_a_row(backend):
    x, mask = torch.randn(1, 2, 70, 8), torch.full((70, 70), torch.finfo().min).triu()
    torch.testing.assert_close(ours(x, x, x, mask), theirs(x, x, x, mask))


def test_dropout_keeps_the_mean_and_follows_the_seed(backend):
    q, v = torch.zeros(4, 300, 8), torch.ones(4, 300, 1)
    results = []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        results.append(ours(q, q, v, dropout_p=0.25))
    assert torch.equal(*results[:2]) and not torch.equal(*results[1:])
    assert results[0].mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (1, 0, 3, 4), (1, 2, 0, 4)])
@pytest.mark.parametrize("grouped", [False, True])
def test_empty_tensors(shape, grouped):
    x = torch.randn(shape)
    assert ours(x, x, x, enable_gqa=grouped).shape == shape


def test_autocast_vmap_and_other_devices():
    x = torch.randn(3, 2, 5, 8)
    with torch.autocast("cpu"):
        assert ours(x, x.bfloat16(), x).dtype == torch.bfloat16
    torch.testing.assert_close(torch.vmap(ours)(x, x, x), theirs(x, x, x))
    assert ours(*[x.to("meta")] * 3).is_meta
    with use_backend("native"), pytest.raises(RuntimeError, match="float64"):
        ours(*[x.double()] * 3)


@pytest.mark.slow
def test_it_compiles_into_one_graph():
    x, mask = torch.randn(2, 2, 3, 5, 8), torch.rand(2, 1, 1, 1, 5) < 0.7
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, x, x, mask), theirs(x, x, x, mask))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": torch.ones(8)}, "query is .8,., but needs 2"),
        ({"key": None}, "key must be a tensor"),
        ({"key": torch.ones(2, 2, 5, 8)}, "pass enable_gqa"),
        ({"key": torch.ones(2, 3, 5, 8), "enable_gqa": True}, "must divide"),
        ({"value": torch.ones(2, 4, 6, 8)}, "must end in"),
        ({"attn_mask": torch.ones(3, 5, 5)}, "attn_mask is .3, 5, 5., which does not broadcast"),
        ({"attn_mask": torch.ones(5, 5).long()}, "attn_mask is torch.int64"),
        ({"attn_mask": causal_lower_right(2, 3)}, "causal bias for"),
        ({"attn_mask": causal_upper_left(5, 5), "is_causal": True}, "must be False"),
        ({"dropout_p": 2}, "between 0 and 1"),
        ({"is_causal": "no"}, "is_causal"),
    ],
)
def test_bad_arguments(changes, message):
    call = dict.fromkeys(["query", "key", "value"], torch.ones(2, 4, 5, 8))
    with pytest.raises((TypeError, ValueError), match=message):
        ours(**call | changes)
