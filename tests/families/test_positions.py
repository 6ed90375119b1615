"""Explicit rotary positions in a stack of our own."""

import pytest
import torch
from torch.testing import assert_close

from fast_transformers.builders import TransformerEncoderBuilder


def encoder(**options):
    sizes = {"n_layers": 2, "n_heads": 2, "query_dimensions": 8, "value_dimensions": 8}
    builder = TransformerEncoderBuilder.from_kwargs(attention_type="full", rotary=True, **sizes)
    model = builder.get().eval()
    vars(model).update(options)
    return model


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_tokens_take_their_positions_with_them(skip_padding, has_gradients):
    model, x = encoder(skip_padding=skip_padding), torch.randn(2, 6, 16)
    real, order = torch.arange(6) < torch.tensor([[6], [4]]), torch.tensor([4, 2, 0, 5, 1, 3])
    with torch.set_grad_enabled(has_gradients):
        expected = model(x, length_mask=real)[:, order][real[:, order]]
        found = model(x[:, order], length_mask=real[:, order], positions=order[None].int())
        assert_close(found[real[:, order]], expected)
        assert not torch.allclose(model(x[:, order])[0], expected[:6], atol=1e-4)


@torch.no_grad()
def test_positions_that_do_not_fit():
    model, x = encoder(), torch.randn(2, 6, 16)
    for shape in (6,), (3, 6), (2, 1):
        with pytest.raises(ValueError, match=r"positions is .* but must be \(N or 1, L\)"):
            model(x, positions=torch.zeros(shape, dtype=torch.int64))
    with pytest.raises(TypeError, match=r"positions is torch\.float32"):
        model(x, positions=torch.zeros(2, 6))
