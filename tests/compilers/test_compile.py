"""torch.compile captures whole models, trains them, and keeps one graph for all lengths."""

from itertools import product

import pytest
import torch
from compilers.stacks import TYPES, Decoder, Encoder, any_encoder, loss, output_and_gradients
from model_helpers import CAUSAL_TYPES, WIDTH, decoder, encoder
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from fast_transformers import use_backend
from fast_transformers.attention_registry import AttentionRegistry
from fast_transformers.masking import LengthMask
from fast_transformers.utils import to_recurrent

MODERN = {
    "rotary": True,
    "n_kv_heads": 2,
    "norm_first": True,
    "normalization": "rms",
    "activation": "swiglu",
}
QUICK = (Encoder, "local"), (Encoder, "delta"), (Decoder, "causal-linear")
LENGTHS = 9, 2, 64, 150  # Below a window, at the edge of a tile, and over several.


def check_training(model, compiler):
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(model.train(), fullgraph=True, backend=counter)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for length in LENGTHS:
        inputs = model.inputs(length)
        for sequence in inputs[::2]:
            torch._dynamo.mark_dynamic(sequence, 1)
        got = output_and_gradients(compiled, model, inputs)
        assert_close(got, output_and_gradients(model, model, inputs))
        for parameter, gradient in zip(model.parameters(), got[1], strict=True):
            parameter.grad = gradient
        optimizer.step()
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("stack", "name"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
        for case in product([Encoder, Decoder], TYPES)
    ],
)
@pytest.mark.sampled(3)
def test_one_graph_trains_at_every_length(stack, name):
    check_training(stack(name), "aot_eager")


@pytest.mark.slow
def test_a_decoder_with_every_option_trains_on_the_portable_back_end():
    with use_backend("portable"):
        check_training(Decoder("delta", **MODERN), "aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stack", "names", "options"),
    [
        (Encoder, ["full", "delta", "gated-linear"], MODERN),
        (Decoder, ["causal-linear", "local"], {}),
    ],
)
@pytest.mark.sampled(2)
def test_inductor_trains_a_hybrid_stack(stack, names, options):
    with use_backend("native"):
        check_training(stack(*names, **options), "inductor")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*not strictly causal")
@pytest.mark.parametrize("name", [name for name in AttentionRegistry.keys if name not in TYPES])
@pytest.mark.sampled(2)
def test_the_other_types_compile(name):
    model, x, real = any_encoder(name), torch.randn(2, 7, WIDTH), torch.rand(2, 7) > 0.3
    # aft-full reads its sums, to see whether they underflowed.
    compiled = torch.compile(model, fullgraph=name != "aft-full", backend="aot_eager")
    results = []
    for run in (compiled, model):
        torch.manual_seed(1)
        results.append(output_and_gradients(run, model, (x, None, real)))
    assert_close(*results)


@pytest.mark.slow
def test_unmarked_lengths_cost_one_more_graph():
    model, counter = (
        encoder(["full", "linear", "local"], n_layers=3),
        CompileCounterWithBackend("eager"),
    )
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for length in LENGTHS:
        x, lengths = Encoder.inputs(length)
        mask = LengthMask(lengths)  # Made outside, as in most programs.
        assert_close(compiled(x, length_mask=mask), model(x, length_mask=mask))
    assert counter.frame_count == 2


def test_compiled_dropout_is_fresh_on_each_call_and_replayed_backward():
    model, inputs = Encoder("full", attention_dropout=0.5).train(), Encoder.inputs(9)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    results = []
    for run in (compiled, model):
        torch.manual_seed(1)
        results.append(output_and_gradients(run, model, inputs))
    assert_close(*results)
    assert loss(compiled(*inputs)) != loss(results[0][0])


def test_a_forced_back_end_holds_in_a_graph_compiled_without_it():
    model = encoder(n_layers=1).double()
    compiled, x = torch.compile(model, fullgraph=True, backend="eager"), torch.randn(2, 3, WIDTH)
    assert_close(compiled(x.double()), model(x.double()))
    with use_backend("native"), pytest.raises(RuntimeError, match="float64"):
        compiled(x.double())


@pytest.mark.slow
@torch.no_grad()
def test_rotary_options_may_change_under_a_dynamic_graph():
    scaling = {"rope_type": "linear", "factor": 2.0}
    model = encoder(n_layers=1, rotary=True, rotary_scaling=scaling)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    x = torch.randn(2, 9, WIDTH)
    if torch.__version__ < "2.13":
        with pytest.raises(RuntimeError, match="constant"):
            compiled(x)
        return
    for factor in 2.0, 5.0:
        model.layers[0].attention.rotary_scaling["factor"] = factor
        assert_close(compiled(x), model(x))


@pytest.mark.slow
@torch.no_grad()
def test_prefill_and_a_step_make_one_graph():
    model = to_recurrent(decoder(["full", "local", "delta"], "linear", n_layers=3, rotary=True))
    x, real = torch.randn(2, 5, WIDTH), LengthMask([5, 2])

    def run():
        _, state = model.prefill(x, x, length_mask=real)
        return model(x[:, 0], x, state=state)

    assert_close(torch.compile(run, fullgraph=True, backend="eager")(), run())


@torch.no_grad()
@pytest.mark.slow
def test_steps_do_not_recompile_as_the_caches_grow():
    model = to_recurrent(encoder(CAUSAL_TYPES, n_layers=len(CAUSAL_TYPES), rotary=True))
    counter = CompileCounterWithBackend("eager")
    compiled, x = torch.compile(model, fullgraph=True, backend=counter), torch.randn(2, 24, WIDTH)
    expected, (_, state) = model.prefill(x)[0], model.prefill(x[:, :2])
    for position in range(2, 24):
        y, state = compiled(x[:, position], state)
        assert_close(y, expected[:, position])
    assert counter.frame_count <= 2
