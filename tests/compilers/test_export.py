"""torch.export keeps our operators, and leaves the batch and the lengths free."""

import io

import pytest
import torch
from compilers.stacks import Decoder, Encoder
from model_helpers import PAPER_TYPES, WIDTH, encoder
from torch.export import Dim
from torch.testing import assert_close

from fast_transformers.masking import TriangularCausalMask


@pytest.mark.parametrize(
    ("stack", "names"),
    [
        (Encoder, ["full", "causal-linear"]),
        pytest.param(Encoder, ["retention", "gated-linear", "delta"], marks=pytest.mark.slow),
        pytest.param(Encoder, PAPER_TYPES, marks=pytest.mark.slow),
        (Decoder, ["linear"]),
        pytest.param(Decoder, ["local"], marks=pytest.mark.slow),
    ],
)
@pytest.mark.sampled(2)
def test_an_exported_model_is_saved_and_runs_at_other_sizes(stack, names):
    model, batch = stack(*names, rotary=True).eval(), Dim("batch")
    axes = [{0: batch, 1: Dim("length")}, {0: batch}, {0: batch, 1: Dim("memory")}, {0: batch}]
    example, file = stack.inputs(5), io.BytesIO()
    program = torch.export.export(model, example, dynamic_shapes=axes[: len(example)])
    assert "torch.ops.fast_transformers." in program.graph_module.code
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    for inputs in (stack.inputs(1, batch=1), stack.inputs(150, batch=4)):
        assert_close(loaded(*inputs), model(*inputs))


def test_bool_masks_stay_inputs():
    model, length = encoder(["conditional-full:linear", "local"]), Dim("length", max=512)

    def inputs(length):
        masks = torch.rand(length, length) > 0.3, torch.rand(2, length) > 0.3
        return torch.randn(2, length, WIDTH), *masks

    x, _, real = inputs(5)
    # Masks whose structure must not be taken for granted.
    example = x, TriangularCausalMask(5).bool_matrix, torch.ones_like(real)
    axes = {1: length}, {0: length, 1: length}, {1: length}
    exported, other = torch.export.export(model, example, dynamic_shapes=axes).module(), inputs(9)
    assert_close(exported(*other), model(*other))
