import pytest
import torch
from approximate_helpers import assert_same_with_gradients

from fast_transformers.aggregate import (
    aggregate,
    broadcast,
    clustered_aggregate,
    clustered_broadcast,
)


@pytest.fixture
def groups():
    """(2, 3, 9) over four groups, of which the last is empty; -1 and 5 are in none."""
    return torch.tensor([-1, 0, 1, 2, 5], dtype=torch.int32)[torch.randint(5, (2, 3, 9))]


def membership(groups, factors):
    """(N, H, L, C): the factor where a position is in a group, else 0."""
    return factors.double()[:, :, None].where(groups[..., None] == torch.arange(4), 0)


@pytest.fixture
def factors():
    factors = torch.randn(2, 3, 4)
    factors[..., 3] = torch.inf
    return factors.requires_grad_()


def test_aggregate(groups, factors):
    x = torch.randn(2, 3, 5, 9).mT.requires_grad_()
    expected = membership(groups, factors).mT @ x.double()
    assert_same_with_gradients(aggregate(x, groups, factors), expected, [x, factors])
    buffer = torch.full((2, 3, 4, 5), torch.nan)
    assert clustered_aggregate(x, groups, factors, torch.tensor([9, 9]), buffer) is buffer
    torch.testing.assert_close(buffer, expected.float())


def test_broadcast(groups, factors):
    y = torch.randn(2, 3, 5, 4).mT.requires_grad_()
    expected = membership(groups, factors) @ y.double()
    assert_same_with_gradients(broadcast(y, groups, factors), expected, [y, factors])
    buffer = torch.full((2, 3, 9, 5), 7.0)
    assert clustered_broadcast(y, groups, None, factors, buffer) is buffer
    skipped = (groups == -1) | (groups == 5)
    torch.testing.assert_close(buffer, expected.float().masked_fill(skipped[..., None], 7))


def test_half_precision_is_summed_in_float32():
    x = torch.ones(1, 1, 1024, 1, dtype=torch.bfloat16)
    mean = aggregate(x, torch.zeros(1, 1, 1024).int(), torch.full((1, 1, 1), 1 / 1024))
    assert (mean.item(), mean.dtype) == (1, torch.bfloat16)


def test_wrong_shapes_are_named(groups, factors):
    with pytest.raises(ValueError, match="G must have shape"):
        aggregate(torch.ones(2, 3, 8, 5), groups, factors)
    with pytest.raises(ValueError, match="X must have shape"):
        broadcast(torch.ones(2, 3, 4, 5), groups, factors, torch.ones(2, 3, 9, 6))
