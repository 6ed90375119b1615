"""A tokenizer's zeros and ones as a length mask, and the names in a mask's errors."""

import pytest
import torch
from models.helpers import encoder, small_model
from torch.testing import assert_close

from fast_transformers._support.values import MaskError
from fast_transformers.builders import TransformerDecoderBuilder
from fast_transformers.masking import BaseMask, FullMask
from fast_transformers.utils import to_recurrent

REAL = torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]]).bool()  # N = L


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32, torch.bfloat16])
def test_zeros_and_ones_are_taken_wherever_padding_is(dtype):
    x, tokens = torch.randn(4, 4, 16), torch.randint(9, (4, 4))
    sizes = {"n_layers": 1, "n_heads": 2, "query_dimensions": 8, "value_dimensions": 8}
    decoder = TransformerDecoderBuilder.from_kwargs(**sizes, causal=True).get().eval()
    stack, model = encoder("full", rotary=True, skip_padding=True).eval(), small_model()
    layer, heads, twin = stack.layers[0].attention, x.view(4, 4, 2, 8), to_recurrent(decoder)

    def results(mask):
        first, state = twin.prefill(x, x, mask, length_mask=mask)
        return (
            stack(x, length_mask=mask),
            layer(x, x, x, None, mask, mask),
            layer.inner_attention(heads, heads, heads, None, mask, mask),
            decoder(x, x, x_length_mask=mask, memory_length_mask=mask),
            first,
            twin(x[:, 0], x, mask, state)[0],
            to_recurrent(model.encoder).prefill(x, length_mask=mask)[0],
            model(tokens, mask),
            model.loss(tokens, mask),
        )

    assert_close(results(REAL.to(dtype)), results(REAL), atol=0, rtol=0)


def test_they_compile():
    model, x = encoder("full", n_layers=1).eval(), torch.randn(4, 4, 16)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(x, length_mask=REAL.long()), model(x, length_mask=REAL))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.tensor([1, 1, 0, 1]), "LengthMask"),
        (torch.ones(4), "LengthMask"),
        (REAL * 2, "other numbers"),
        (REAL / 2, "other numbers"),
        (torch.where(REAL, 0, -torch.inf), "other numbers"),
        (torch.zeros(4, 4), "only float zeros"),
        (REAL.float().requires_grad_(), "gradient"),
        (REAL[:, :3].long(), r"must be \(4, 4\)"),
    ],
)
def test_lengths_and_biases_are_not_mistaken_for_them(mask, message):
    with pytest.raises(MaskError, match=f"^length_mask .*{message}"):
        encoder("full")(torch.randn(4, 4, 16), length_mask=mask)


def test_as_attn_mask_integers_point_to_length_mask():
    with pytest.raises(MaskError, match="pass it as length_mask"):
        encoder("full")(torch.randn(4, 4, 16), REAL.long())


def test_an_error_gets_the_name_of_its_argument_by_its_type():
    class Broken(BaseMask):
        @property
        def bool_matrix(self):
            raise MaskError("its author says no.")

    model, x, negative = encoder("full"), torch.randn(4, 4, 16), FullMask(4)
    negative.float_matrix = -torch.ones(4, 4)
    with pytest.raises(MaskError, match=r"^attn_mask cannot be applied: its float_matrix"):
        model(x, negative)
    with pytest.raises(MaskError, match=r"^its author"):
        model(x, Broken())
