"""A GPU does not look at the values of masks or sums, and gives the results of a CPU that does."""

import pytest
import torch
from model_helpers import WIDTH, encoder

from fast_transformers.functional.aft import aft_full
from fast_transformers.masking import FullMask, LengthMask

LENGTH = 12


def edited_after_reading():
    mask = LengthMask(torch.arange(1, LENGTH + 1))
    mask.additive_matrix[3, 1] = -0.5
    mask.lengths[5] = 2
    return mask


def only_read():
    mask = FullMask(LENGTH)
    assert mask.float_matrix.all() and mask.all_ones
    return mask


MASKS = {
    "triangle": lambda: torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(),
    "all true": lambda: torch.ones(LENGTH, LENGTH, dtype=torch.bool),
    "only read": only_read,
    "edited": edited_after_reading,
}


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *((kind, form) for kind in ("full", "aft-full") for form in MASKS),
        ("causal-linear", "triangle"),
        ("linear", "all true"),
        ("linear", "only read"),
    ],
)
def test_the_same_results(request, kind, form):
    model = encoder(kind, n_layers=1, query_dimensions=4, max_sequence_length=LENGTH)
    x, lengths = torch.randn(2, LENGTH, WIDTH), LengthMask([LENGTH, 7])
    expected = model(x, MASKS[form](), lengths)
    request.getfixturevalue("like_a_gpu")
    torch.testing.assert_close(model(x, MASKS[form](), lengths), expected)


def test_a_mask_that_a_type_cannot_apply_still_fails(like_a_gpu):
    with pytest.raises(RuntimeError, match="not lower triangular"):
        encoder("causal-linear")(torch.randn(2, LENGTH, WIDTH), MASKS["all true"]())


def test_aft_is_right_under_a_far_larger_key_or_else_nan(like_a_gpu):
    q, k, v = torch.zeros(3, 1, 2, 1, 2)
    k[0, 1, 0], v[0, 0] = torch.tensor([200.0, 300.0]), 2
    factors = torch.zeros(2, 1), torch.zeros(2, 1)
    y = aft_full(q, k, v, factors, causal=True, key_mask=None, mask=None, legacy=False)
    assert y[0, 0, 0, 0] == 1 and y[0, 0, 0, 1].isnan()
