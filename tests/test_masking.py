import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fast_transformers.masking import BaseMask, FullMask, LengthMask, TriangularCausalMask

T, F = True, False


class Checkerboard(BaseMask):
    def __init__(self):
        pass

    @property
    def bool_matrix(self):
        return torch.tensor([[T, F], [F, T]])


def test_a_subclass_only_supplies_the_matrix():
    mask = Checkerboard()
    assert mask and mask.shape == (2, 2)
    assert_close(mask.float_matrix, torch.eye(2))
    assert_close(mask.additive_matrix, torch.eye(2).log())
    assert_close(mask.additive_matrix_finite, (1 - torch.eye(2)) * -1e24)
    assert mask.additive_matrix is mask.additive_matrix
    assert not mask.all_ones and not mask.lower_triangular
    with pytest.raises(ValueError, match="lengths"):
        _ = mask.lengths


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: FullMask(3), (3, 3)),
        (lambda: FullMask(2, 3), (2, 3)),
        (lambda: FullMask(N=2, M=3), (2, 3)),
        (lambda: FullMask(N=2), (2, 2)),
        (lambda: FullMask(2, M=3), (2, 3)),
        (lambda: FullMask(np.int64(2), np.int32(3)), (2, 3)),
        (lambda: FullMask(2, 0), (2, 0)),
    ],
)
def test_sizes_make_an_all_true_mask(make, shape):
    mask = make()
    assert mask and mask.all_ones and mask.shape == shape
    assert_close(mask.bool_matrix, torch.ones(shape, dtype=torch.bool))
    assert mask.lengths.tolist() == mask._lengths.tolist() == [shape[1]] * shape[0]


@pytest.mark.parametrize(
    "make",
    [
        FullMask,
        lambda: FullMask(M=2),
        lambda: FullMask(torch.ones(2, 2)),
        lambda: FullMask(-1),
        lambda: FullMask(2.5),
        lambda: LengthMask(torch.ones(2, 2)),
        lambda: LengthMask(torch.tensor([T, F])),
        lambda: TriangularCausalMask("3"),
    ],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(ValueError):
        make()


def test_masks_copy_their_tensor():
    matrix, lengths = torch.ones(2, 2, dtype=torch.bool), torch.tensor([2, 2])
    masks = FullMask(matrix), LengthMask(lengths)
    matrix.zero_(), lengths.zero_()
    assert all(mask.all_ones for mask in masks)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
def test_length_mask(dtype):
    lengths = torch.tensor([1, 3, 0], dtype=dtype)
    assert LengthMask(lengths).bool_matrix.tolist() == [[T, F, F], [T, T, T], [F, F, F]]
    assert LengthMask(lengths, max_len=lengths.max()).shape == (3, 3)
    assert LengthMask(lengths, 2)._lengths.tolist() == [1, 2, 0]
    assert LengthMask(lengths[:0]).shape == (0, 0)


def test_lengths_of_a_transposed_3d_mask():
    matrix = (torch.arange(4) < torch.tensor([[1, 2, 3], [4, 0, 2]])[..., None]).transpose(0, 1)
    assert FullMask(matrix).lengths.tolist() == [[1, 4], [2, 0], [3, 2]]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (TriangularCausalMask(3), True),
        (LengthMask(torch.tensor([1, 2]), 5), True),
        (FullMask(torch.ones(2, 4, dtype=torch.bool).tril()), True),
        (FullMask(1), True),
        (FullMask(torch.ones(4, 2, dtype=torch.bool).tril()), False),
        (FullMask(torch.ones(1, 2, 2, dtype=torch.bool).tril()), False),
        (FullMask(torch.tensor([[F, T], [T, T]])), False),
        (FullMask(2), False),
    ],
)
def test_lower_triangular(mask, expected):
    assert mask.lower_triangular is expected


def test_structure_is_known_without_a_matrix():
    size = 1_000_000  # A matrix of this size would take a terabyte.
    for mask, expected in [
        (FullMask(size), (True, False)),
        (TriangularCausalMask(size), (False, True)),
        (LengthMask(torch.full((size,), 7), size), (False, False)),
    ]:
        assert mask.shape == (size, size)
        assert (mask.all_ones, mask.lower_triangular) == expected
