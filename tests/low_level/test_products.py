import importlib

import pytest
import torch
from approximate_helpers import assert_same_with_gradients, assert_values

from fast_transformers.causal_product import CausalDotProduct, causal_dot_product
from fast_transformers.functional import slot_products
from fast_transformers.local_product import local_dot_product, local_weighted_average
from fast_transformers.sparse_product import (
    clustered_sparse_dot_product,
    clustered_sparse_weighted_average,
    sparse_dot_product,
    sparse_weighted_average,
)


def strided(length, width, dtype=torch.float32):
    """(2, 3, length, width), with no axis in its usual place."""
    return torch.randn(width, length, 3, 2, dtype=dtype).permute(3, 2, 1, 0).requires_grad_()


def rows_at(x, slots):
    """Float64 (N, H, L, slots, width): x[slots], and zeros for a slot outside x."""
    chosen = slots[..., None] == torch.arange(x.shape[2])
    return chosen.double() @ x.double()[:, :, None]


def dot(q, k, slots):
    return (q.double()[:, :, :, None] * rows_at(k, slots)).sum(-1)


def average(w, v, slots):
    return (w.double()[..., None] * rows_at(v, slots)).sum(-2)


@pytest.mark.parametrize("length", [0, 1, 70])
def test_causal_product(backend, length):
    q, k, v = inputs = [strided(length, width) for width in (4, 4, 5)]
    expected = (q.double() @ k.double().mT).tril() @ v.double()
    assert_same_with_gradients(causal_dot_product(q, k, v).div_(8), expected / 8, inputs)


def test_causal_product_takes_an_expanded_gradient(backend):
    q, k, v = (torch.ones(1, 1, 2, 4, requires_grad=True) for _ in range(3))
    causal_dot_product(q, k, v).sum().backward()
    assert_values(q.grad, [4] * 4 + [8] * 4)
    assert_values(v.grad, [8] * 4 + [4] * 4)


def test_causal_product_has_a_second_derivative():
    x = torch.ones(1, 1, 1, 1, requires_grad=True)
    (first,) = torch.autograd.grad(causal_dot_product(x, x, x) * x, x, create_graph=True)
    assert torch.autograd.grad(first, x)[0].item() == pytest.approx(12)


def test_other_libraries_find_the_causal_product():
    importlib.import_module("fast_transformers.causal_product.causal_product_cuda")
    assert issubclass(CausalDotProduct, torch.autograd.Function)
    assert CausalDotProduct.apply == causal_dot_product


@pytest.mark.parametrize(
    ("length", "keys", "context"),
    [(9, 9, 1), (65, 65, 4), (140, 20, 5), (20, 70, 6), (5, 5, 16), (0, 3, 2), (3, 0, 2)],
)
def test_local_products(length, keys, context):
    q, k, a, v = strided(length, 4), strided(keys, 4), strided(length, context), strided(keys, 3)
    slots = torch.arange(length)[:, None] - context // 2 + torch.arange(context)
    assert_same_with_gradients(local_weighted_average(a, v), average(a, v, slots), [a, v])

    mask, lengths = torch.randn(length, keys), torch.tensor([keys, keys // 2], dtype=torch.int32)
    bias = ((slots[..., None] == torch.arange(keys)) * mask[:, None]).sum(-1)
    inside = (slots >= 0) & (slots < lengths[:, None, None, None])
    dirty = k.where(torch.arange(keys)[:, None] < lengths[:, None, None, None], torch.nan)
    actual = local_dot_product(q, dirty, mask, lengths, context)
    assert_same_with_gradients(actual, (dot(q, k, slots) + bias).where(inside, -1e24), [q, k])


@pytest.mark.parametrize("length", [0, 13])
def test_sparse_products(monkeypatch, length):
    monkeypatch.setattr(slot_products, "_GATHERED_ELEMENTS", 200)
    q, k, w, v = strided(length, 4), strided(7, 4), strided(length, 5), strided(7, 3)
    top = torch.randint(7, (2, 3, length, 5))
    assert_same_with_gradients(sparse_dot_product(q, k, top), dot(q, k, top), [q, k])
    assert_same_with_gradients(sparse_weighted_average(w, v, top), average(w, v, top), [w, v])

    top, groups = torch.randint(7, (2, 3, 4, 5)), torch.randint(-1, 6, (2, 3, length)).int()
    slots = top.take_along_dim(groups.long().clamp(0, 3)[..., None], 2)
    slots[(groups < 0) | (groups > 3)] = -1
    counts, lengths = torch.zeros(2, 3, 4).int(), torch.full((2,), length)
    actual = clustered_sparse_dot_product(q, k, top, groups, counts, lengths)
    assert_same_with_gradients(actual, dot(q, k, slots), [q, k])
    actual = clustered_sparse_weighted_average(w, v, top, groups, counts)
    assert_same_with_gradients(actual, average(w, v, slots), [w, v])


TOP = torch.tensor([0, 5, 5, 2]).expand(2, 3, 6, 4)
PRODUCTS = {
    "causal": lambda x, y: causal_dot_product(x, y, y),
    "local dot": lambda x, y: local_dot_product(
        x, y, torch.zeros(6, 6), torch.tensor([6, 4]), 3
    ).clamp(min=-50),
    "local average": local_weighted_average,
    "sparse dot": lambda x, y: sparse_dot_product(x, y, TOP),
    "sparse average": lambda x, y: sparse_weighted_average(x, y, TOP),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_twice_differentiable(name):
    inputs = [strided(6, 4, torch.float64) for _ in range(2)]
    assert torch.autograd.gradgradcheck(PRODUCTS[name], inputs, fast_mode=True)


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(name, dtype, autocast):
    x, y = strided(6, 4, dtype), strided(6, 4, dtype)
    expected = PRODUCTS[name](x.float(), y.float())
    with torch.autocast("cpu", dtype, enabled=autocast):
        actual = PRODUCTS[name](x.float() if autocast else x, y)
    assert autocast or actual.dtype == dtype
    tolerance = 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(actual.float(), expected, rtol=tolerance, atol=tolerance)
    assert torch.autograd.grad(actual.sum(), x)[0].isfinite().all()


X, SHORT = torch.ones(2, 1, 4, 3), torch.ones(2, 1, 2, 3)
MASK, LENGTHS, GROUPS = torch.zeros(4, 4), torch.tensor([4, 4]), torch.zeros(2, 1, 4).int()


@pytest.mark.parametrize(
    ("product", "arguments", "message"),
    [
        (causal_dot_product, (X, X[:1], X[:1]), r"K must have shape \(N=2"),
        (causal_dot_product, (X, X, SHORT), "V must have shape"),
        (causal_dot_product, (X.long(), X, X), "Q must have a floating"),
        (local_dot_product, (X, X, MASK[:3, :3], LENGTHS, 2), "mask must have shape"),
        (local_dot_product, (X, X, MASK, LENGTHS + 5, 2), "key_lengths must lie in 0..4, got 9"),
        (local_dot_product, (X, X, MASK, LENGTHS, 0), "local context"),
        (local_weighted_average, (X, X.to("meta")), "V is on meta"),
        (sparse_dot_product, (X, SHORT, X.long() * 7), "topk must lie in 0..1, got 7"),
        (sparse_dot_product, (X, SHORT, X.long() * 10**9), "topk must lie"),
        (sparse_dot_product, (X, SHORT, X), "topk must have an integer"),
        (sparse_weighted_average, (X, SHORT, -X.long()), "got -1"),
        (clustered_sparse_weighted_average, (X, SHORT, X.long() * 2, GROUPS, None), "got 2"),
    ],
)
def test_bad_arguments_are_named(product, arguments, message):
    with pytest.raises(ValueError, match=message):
        product(*arguments)
