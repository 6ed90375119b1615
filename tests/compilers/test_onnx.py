"""ONNX graphs hold only standard operators, and are right at sizes they were not traced at."""

import onnxruntime
import pytest
import torch
from compilers.stacks import Decoder, Encoder
from model_helpers import PAPER_TYPES, WIDTH, encoder
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from fast_transformers.utils import to_recurrent

pytestmark = pytest.mark.slow


def in_onnxruntime(model, example, axes=None):
    """A function with the model's arguments, which gives the list of its results."""
    program = torch.onnx.export(model.eval(), example, dynamic_shapes=axes, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        program.model_proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )

    def run(*inputs):
        pairs = zip(session.get_inputs(), tree_leaves(inputs), strict=True)
        results = session.run(None, {slot.name: x.numpy() for slot, x in pairs})
        return [torch.from_numpy(result) for result in results]

    return run


@pytest.mark.parametrize(
    ("stack", "names", "options"),
    [
        (Encoder, ["full"], {}),
        (Encoder, ["linear"], {}),
        (Encoder, ["causal-linear"], {}),
        (Encoder, ["local"], {}),
        (Encoder, ["causal-linear", "full"], {"rotary": True, "n_kv_heads": 2}),
        (Decoder, ["local"], {}),
        (Decoder, ["causal-linear"], {}),
    ],
)
@torch.no_grad()
@pytest.mark.sampled(6)
def test_a_stack_runs_at_other_sizes(stack, names, options):
    model, example, batch = stack(*names, **options), stack.inputs(20), Dim("batch")
    axes = [{0: batch, 1: Dim("length")}, {0: batch}, {0: batch, 1: Dim("memory")}, {0: batch}]
    run = in_onnxruntime(model, example, axes[: len(example)])
    for length, batch in ((1, 2), (7, 1), (64, 3), (65, 4), (700, 2)):
        inputs = stack.inputs(length, batch)
        assert_close(run(*inputs), [model(*inputs)])


@pytest.mark.parametrize(
    "names",
    [
        ["causal-linear"],
        ["full", "local"],
        ["retention", "gated-linear", "delta"],
        PAPER_TYPES,
    ],
)
@torch.no_grad()
@pytest.mark.sampled(2)
def test_a_step_feeds_on_its_own_state(names):
    model = to_recurrent(encoder(names, n_layers=len(names), rotary=True))
    x = torch.randn(2, 80, WIDTH)
    example = x[:, 0].clone(), model.prefill(x[:, :3])[1]
    run = in_onnxruntime(model, example, tree_map(lambda x: [Dim.AUTO] * x.dim(), example))
    expected, (_, state) = model.prefill(x)[0], model.prefill(x[:, :1])
    for position in range(1, 80):
        y, *state = run(x[:, position], state)
        assert_close(y, expected[:, position])


@pytest.mark.parametrize("name", ["retention", "gated-linear", "delta", *PAPER_TYPES])
@torch.no_grad()
@pytest.mark.sampled(4)
def test_a_gated_encoder_runs_at_a_fixed_length(name):
    model, inputs = Encoder(name), Encoder.inputs(70)
    assert_close(in_onnxruntime(model, Encoder.inputs(70))(*inputs), [model(*inputs)])


def test_a_gated_encoder_refuses_a_free_length():
    with pytest.warns(match="fixed length"), pytest.raises(torch.onnx.OnnxExporterError):
        in_onnxruntime(Encoder("retention"), Encoder.inputs(20), [{1: Dim("length")}, None])
