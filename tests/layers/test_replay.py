"""A step is one native call, which gives what the modules would, whatever is done to them."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from model_helpers import WIDTH, decoder, encoder, leaves, steps
from torch import nn
from torch.testing import assert_close

from fast_transformers import use_backend
from fast_transformers.attention import Context
from fast_transformers.backends.native import _library
from fast_transformers.builders import RecurrentEncoderBuilder
from fast_transformers.events import AttentionEvent, EventDispatcher, IntermediateOutput
from fast_transformers.functional.rotary import rotate
from fast_transformers.masking import LengthMask
from fast_transformers.utils import reorder_state, to_recurrent

each_build = pytest.mark.parametrize("kernels", _library.supported_builds(), indirect=True)
each_state = pytest.mark.parametrize("kind", ["linear", "full"])
TYPES = ["full", "local", "causal-linear", "retention", "gated-linear", "delta"]
TYPES += ["gated-deltanet", "kda", "gla", "mamba2"]
MODERN = {
    "norm_first": True,
    "normalization": "rms",
    "activation": "swiglu",
    "rotary": True,
    "rotary_fraction": 2 / 3,
    "n_kv_heads": 2,
    "qk_norm": True,
    "bias": False,
    "softcap": 3,
    "sinks": True,
    "alibi": True,
}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def stepper(kind, **options):
    model = encoder(kind, RecurrentEncoderBuilder, **options)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return model


def assert_agrees_with_float64(model, x, tolerance=1e-5):
    with use_backend("portable"):
        expected = steps(copy.deepcopy(model).double(), x.double())
    options = {"rtol": tolerance, "atol": tolerance, "check_dtype": False, "equal_nan": True}
    assert_close(steps(model, x), expected, **options)


@each_build
@pytest.mark.parametrize("options", [{}, MODERN], ids=["stock", "modern"])
@pytest.mark.parametrize("kind", [*TYPES, ["delta", "full"]], ids=str)
def test_every_type_steps_in_one_call(kernels, launched, kind, options):
    x = torch.randn(3, 20, 2 * WIDTH)[..., ::2]
    x[0, 15, 0] = torch.nan
    assert_agrees_with_float64(stepper(kind, **options), x, 2e-5)
    assert launched[-18:] == 18 * ["replay"]


@each_state
@pytest.mark.parametrize("count", [1, 2, 5])
def test_large_layers_share_their_work_and_repeat_bit_for_bit(launched, threads, kind, count):
    sizes = {"query_dimensions": 32, "value_dimensions": 33, "feed_forward_dimensions": 260}
    model, x = stepper(kind, activation="gelu", **sizes), torch.randn(7, 6, 132)
    first = steps(model, x)
    threads(count)
    assert_agrees_with_float64(model, x)
    assert_close(steps(model, x), first, rtol=0, atol=0)
    assert launched[-5:] == 5 * ["replay"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", TYPES)
def test_half_precision_replays_what_it_recorded(launched, kind, dtype):
    model, x = stepper(kind, **MODERN).to(dtype), torch.randn(2, 3, WIDTH, dtype=dtype)
    state = model.prefill(x[:, :2])[1]
    recorded = model(x[:, 2], state)
    assert_close(model(x[:, 2], state), recorded, rtol=0, atol=0)
    assert launched[-1] == "replay"
    assert_close(recorded[0], model.prefill(x)[0][:, 2], rtol=0, atol=32 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("kind", ["full", "local", "gated-deltanet"])
def test_a_padded_batch_replays(launched, kind):
    model, x = stepper(kind, **MODERN), torch.randn(2, 30, WIDTH)
    state = model.prefill(x[:, :4], length_mask=LengthMask(torch.tensor([4, 1])))[1]
    y = steps(model, x[:, 4:], state=state)[0]
    assert launched[-25:] == 25 * ["replay"]
    assert_close(y[1:], model.prefill(torch.cat([x[1:, :1], x[1:, 4:]], 1))[0][:, 1:])


@pytest.mark.parametrize("cross", ["full", "linear"])
@pytest.mark.parametrize("lengths", [None, [5, 2]])
def test_a_decoder_replays(launched, cross, lengths):
    model = decoder("full", cross, causal=True)
    x, memory = torch.randn(2, 6, WIDTH), torch.randn(2, 5, WIDTH)
    mask, twin = lengths and LengthMask(torch.tensor(lengths)), to_recurrent(model)
    y, state = steps(twin, x, memory, mask)
    assert launched[-4:] == 4 * ["replay"]
    assert_close(y, model(x, memory, memory_length_mask=mask))
    other = LengthMask(torch.tensor([1, 5]))
    changed = twin(x[:, 0], memory, other, state)[0]
    with use_backend("portable"):
        assert_close(changed, twin(x[:, 0], memory, other, state)[0])


@each_state
def test_a_state_may_branch_be_reordered_and_have_any_strides(launched, kind):
    model, x = stepper(kind), torch.randn(2, 9, WIDTH)
    state = steps(model, x[:, :3])[1]
    first = steps(model, x[:, 3:6], state=state)
    kept = copy.deepcopy(first)
    steps(model, x[:, 6:], state=state)
    assert_close(first, kept, rtol=0, atol=0)
    assert_close(
        steps(model, x.flip(0)[:, 3:6], state=reorder_state(state, [1, 0]))[0].flip(0), kept[0]
    )
    assert launched[-9:] == 9 * ["replay"]
    strided = [[tensor.mT.contiguous().mT for tensor in entry] for entry in state]
    assert_close(steps(model, x[:, 3:6], state=strided), kept)


@each_state
def test_a_hook_on_any_module_runs(kind):
    model, x, seen = stepper(kind), torch.randn(2, 3, WIDTH), []
    for name, module in model.named_modules():
        steps(model, x)
        if name != "layers":
            with module.register_forward_hook(lambda *_: seen.append(1)):
                steps(model, x)
            assert len(seen) >= 3, name
        seen.clear()


def test_the_other_layers_replay_around_a_hook(launched):
    model = stepper("full", n_layers=3)
    model.layers[1].linear1.register_forward_hook(lambda module, x, y: 2 * y)
    assert_agrees_with_float64(model, torch.randn(2, 3, WIDTH))
    assert launched[-1 - launched[::-1].index("replay") :] == [
        "replay",
        "norm",
    ]  # The last layer, and the norm.


def set_data(linear, change):
    linear.weight.data = change(linear.weight.data)


CHANGES = {
    "pre-norm": lambda layer: setattr(layer, "norm_first", True),
    "eps": lambda layer: setattr(layer.norm1, "eps", 1.0),
    "rotary": lambda layer: setattr(layer.attention, "rotary", True),
    "activation": lambda layer: setattr(layer, "activation", torch.tanh),
    "unknown activation": lambda layer: setattr(layer, "activation", torch.sin),
    "dropout": lambda layer: setattr(layer.dropout.train(), "p", 1.0),
    "other norm": lambda layer: setattr(layer, "norm2", nn.RMSNorm(WIDTH, eps=1e-3)),
    "no bias": lambda layer: setattr(layer.linear1, "bias", None),
    "in place": lambda layer: layer.linear1.weight.data.mul_(2),
    "other memory": lambda layer: set_data(layer.linear1, torch.neg),
    "transposed": lambda layer: set_data(layer.attention.value_projection, torch.t),
    "swapped": lambda layer: torch.utils.swap_tensors(
        layer.norm1.weight, nn.Parameter(torch.randn(WIDTH))
    ),
}


@each_state
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_recording_counts(launched, kind, change):
    model, x = stepper(kind), torch.randn(2, 4, WIDTH)
    steps(model, x)
    assert launched[-1] == "replay"
    CHANGES[change](model.layers[1])
    assert_agrees_with_float64(model, x)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (nn.functional, "logsigmoid"),
        (nn.functional, "layer_norm"),
        (nn.Linear, "forward"),
        (Context, "linear_attention"),
    ],
)
def test_a_patch_after_the_recording_runs(monkeypatch, owner, name):
    model, x, seen = stepper("gated-linear"), torch.randn(2, WIDTH), []
    state, original = steps(model, x[:, None].expand(-1, 3, -1))[1], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **kw: seen.append(1) or original(*a, **kw))
    for _ in range(3):
        model(x, state)
        assert seen
        seen.clear()


def test_a_programs_own_function_runs_at_every_step():
    model, seen = stepper("linear"), []
    model.layers[0].activation = lambda x: seen.append(1) or x
    steps(model, torch.randn(2, 5, WIDTH))
    assert len(seen) == 5


@pytest.mark.parametrize("event", [AttentionEvent, IntermediateOutput])
def test_listeners_and_autograd_see_each_step(event):
    dispatcher, events = EventDispatcher(), []
    model, x = stepper("full", event_dispatcher=dispatcher), torch.randn(2, 3, WIDTH)
    state = steps(model, x)[1]
    with torch.enable_grad():
        assert model(x[:, 0], state)[0].requires_grad
    dispatcher.listen(event, events.append)
    steps(model, x)
    assert len(events) == 6


@each_state
def test_a_wrong_shape_anywhere_never_reaches_a_replay(launched, kind):
    model, x = stepper(kind, n_layers=1), torch.randn(2, WIDTH)
    state = steps(model, torch.randn(2, 3, WIDTH))[1]
    for tensor in x, *leaves(state), *model.parameters():
        whole = tensor.data
        for axis in range(whole.dim()):
            model(x, state), model(x, state), launched.clear()
            tensor.data = whole.repeat_interleave(3, axis)
            with pytest.raises((ValueError, RuntimeError)):
                model(x, state)
            assert "replay" not in launched
            tensor.data = whole


def test_copies_and_threads_have_their_own():
    model, x = stepper("full", rotary=True), torch.randn(4, 2, 12, WIDTH)
    expected = [steps(model, one) for one in x]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(torch.no_grad()(lambda one: steps(model, one)), x)), expected)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        other.norm.bias += 1
        assert_close(steps(other, x[0])[0], expected[0][0] + 1)


@each_build
@pytest.mark.parametrize("fraction", [1, 0.5])
def test_rotation_in_a_kernel(kernels, launched, fraction):
    q, k = torch.randn(2, 3, 3, 72)[..., ::2], torch.randn(2, 3, 1, 36)
    positions = torch.tensor([[0, 5, 2**31 - 1]])
    expected = rotate(positions, q.double(), k.double(), base=500.0, fraction=fraction)
    turned = rotate(positions, q, k, base=500.0, fraction=fraction)
    assert_close(turned, expected, check_dtype=False, rtol=0, atol=1e-5)
    assert launched == ["rotate"]
