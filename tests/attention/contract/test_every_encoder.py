"""What holds for an encoder around any registered attention: masks as people give them, dtypes."""

import pytest
import torch
from attention.contract.subjects import HEADS, LENGTH, SUBJECTS, WIDTH, over, refuses
from torch.testing import assert_close

from fast_transformers.masking import FullMask, LengthMask, TriangularCausalMask

pytestmark = pytest.mark.filterwarnings("ignore:.*not strictly causal")
every_subject = over(SUBJECTS)


def tokens():
    return torch.randn(2, LENGTH, HEADS * WIDTH)


def encode(subject, model, x, lengths=None, attn_mask=None):
    if attn_mask is None and subject.causal:
        attn_mask = TriangularCausalMask(LENGTH)
    torch.manual_seed(1)
    return model(x, attn_mask, lengths)


@every_subject
def test_real_rows_ignore_nan_in_the_padding(subject, backend):
    model, x = subject.encoder(n_layers=2), tokens()
    real = torch.stack([torch.arange(LENGTH) < 6, torch.arange(LENGTH) > 0])
    dirty = x.where(real[..., None], torch.nan)
    assert_close(encode(subject, model, dirty, real)[real], encode(subject, model, x, real)[real])


@every_subject
def test_an_empty_sample_leaves_the_gradients_finite(subject, backend):
    model = subject.encoder()
    y = encode(subject, model, tokens(), LengthMask([LENGTH, 0]))
    gradients = torch.autograd.grad(y[0, :, 0].sum(), model.parameters(), materialize_grads=True)
    assert all(gradient.isfinite().all() for gradient in gradients)


@every_subject
def test_each_form_of_a_length_mask_means_the_same(subject):
    model, x, plain = subject.encoder(), tokens(), LengthMask([5, 5], LENGTH)
    expected = encode(subject, model, x, plain)
    narrow, one_row = LengthMask([5, 5]), LengthMask([5], LENGTH)
    int32 = LengthMask(torch.tensor([5, 5], dtype=torch.int32), LENGTH)
    for form in (narrow, one_row, int32, plain.bool_matrix, FullMask(plain.bool_matrix)):
        assert_close(encode(subject, model, x, form), expected)
    unpadded = encode(subject, model, x)
    assert not torch.allclose(unpadded, expected)
    for form in (FullMask(2, LENGTH), LengthMask([LENGTH, 250], LENGTH)):
        assert_close(encode(subject, model, x, form), unpadded)


@every_subject
def test_padding_given_as_attn_mask_points_to_length_mask(subject):
    with pytest.raises(ValueError, match="length_mask"):
        encode(subject, subject.encoder(), tokens(), attn_mask=LengthMask([LENGTH, 3]))


@over([subject for subject in SUBJECTS if not subject.causal])
def test_the_size_of_an_all_true_mask_does_not_matter(subject):
    model, x = subject.encoder(), tokens()
    assert_close(encode(subject, model, x, attn_mask=FullMask(3)), encode(subject, model, x))


@over([one for one in SUBJECTS if not one.causal and not refuses(one, torch.eye(LENGTH) == 0)])
def test_a_3d_mask_is_per_sample(subject):
    model, x, mask = subject.encoder(), tokens(), torch.rand(HEADS, LENGTH, LENGTH) > 0.4
    each = [encode(subject, model, x[n, None], attn_mask=mask[n]) for n in range(2)]
    assert_close(encode(subject, model, x, attn_mask=mask), torch.cat(each))


@every_subject
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def test_a_model_trains_cast_or_under_autocast(subject, dtype, backend):
    model, x, lengths = subject.encoder().train(), tokens(), LengthMask([LENGTH, 5])
    with torch.autocast("cpu", dtype):
        mixed = encode(subject, model, x, lengths)
    found = torch.autograd.grad(mixed[..., 0].sum(), model.parameters(), materialize_grads=True)
    y = encode(subject, model.to(dtype), x.to(dtype), lengths)
    found += torch.autograd.grad(y[..., 0].sum(), model.parameters(), materialize_grads=True)
    assert y.dtype == dtype
    assert all(tensor.isfinite().all() for tensor in (mixed, y, *found))


@every_subject
def test_the_default_dtype_does_not_reach_a_float32_model(subject, backend):
    model, x, lengths = subject.encoder(), tokens(), LengthMask([LENGTH, 5])
    expected = encode(subject, model, x, lengths)
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(encode(subject, model, x, lengths), expected)
    finally:
        torch.set_default_dtype(torch.float32)
