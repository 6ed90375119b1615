"""A NaN in a real input shows: no fast exp, max or conversion may lose it."""

import pytest
import torch
from backends.native.drawing import DTYPES
from backends.native.examples import OPERATORS, example
from oracles import evaluate

from fast_transformers.functional import softmax_attention

pytestmark = pytest.mark.usefixtures("kernels")


def with_nan(x, index, all_ones):
    """The usual NaN, or the negative one with every bit set, which careless rounding wraps to 0."""
    x = x.clone()
    x[index] = torch.nan
    if all_ones:
        x.view({2: torch.int16, 4: torch.int32}[x.itemsize])[index] = -1
    return x


@pytest.mark.parametrize("operator", OPERATORS)
def test_nan_reaches_the_last_query(operator):
    for length, dtype in [(length, dtype) for length in (1, 70) for dtype in DTYPES]:
        function, tensors = example(operator, length, dtype)
        assert function(**tensors).isfinite().all()
        for name, x in tensors.items():
            for end in 0, -1:  # The first token and lane, then the last of a partial vector.
                index = [end] * x.dim()
                if name in ("q", "mask"):
                    index[name == "q"] = -1
                output = function(**tensors | {name: with_nan(x, tuple(index), end == -1)})
                assert output[0, -1].isnan().any(), (name, length, dtype, end)


@pytest.mark.parametrize("operator", OPERATORS)
def test_nan_in_the_gradient_of_the_output_reaches_every_input(operator):
    function, tensors = example(operator, 70)
    output = function(**{name: x.requires_grad_() for name, x in tensors.items()})
    cotangent = with_nan(torch.ones_like(output), (0, -1, 0, -1), all_ones=False)
    gradients = torch.autograd.grad(output, list(tensors.values()), cotangent)
    assert [name for name, x in zip(tensors, gradients, strict=True) if not x.isnan().any()] == []


@pytest.mark.parametrize("operator", OPERATORS)
def test_nan_stays_in_its_sample(operator):
    function, tensors = example(operator, 70, batch=3)
    clean = evaluate(function, tensors)
    for name in tensors.keys() - {"mask"}:
        tensors[name][[0, 2]] = torch.nan
    for name, x in evaluate(function, tensors).items():
        assert name == "dmask" or torch.equal(x[1], clean[name][1]), name


@pytest.mark.parametrize("length", [1, 70])
def test_nan_score_shows_beside_a_far_larger_one_and_under_dropout(length):
    q, k, v = torch.ones(1, length, 1, 4), torch.zeros(1, 200, 1, 4), torch.ones(1, 200, 1, 4)
    k[0, 3], k[0, 199] = torch.nan, 1e4
    assert softmax_attention(q, k, v, dropout=0.9).isnan().all()
