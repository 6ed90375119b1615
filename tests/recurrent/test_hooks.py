"""Whatever a call of a module would run, a twin and `prefill` run it too, or refuse by its name."""

import pickle
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from model_helpers import WIDTH, decoder, encoder, steps
from torch.nn.modules import module as every_module
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from fast_transformers.masking import LengthMask
from fast_transformers.recurrent.attention import RecurrentLinearAttention
from fast_transformers.utils import to_recurrent

ENCODER = ["", "layers.1", "layers.1.attention", "layers.1.attention.inner_attention"]
DECODER = ["", "layers.1"]
DECODER += [
    f"layers.1.{x}_attention{y}" for x in ("self", "cross") for y in ("", ".inner_attention")
]
each_place = pytest.mark.parametrize(
    ("kind", "path"), [*(("encoder", x) for x in ENCODER), *(("decoder", x) for x in DECODER)]
)


def model_and_context(kind):
    if kind == "encoder":
        return encoder(["local", "delta"], causal=True, rotary=True, global_tokens=1), ()
    return decoder(causal=True), (torch.randn(2, 5, WIDTH),)


def steer(module, args, result):
    assert args[0].dim() == (3 if "inner" in module.path else 2)
    return result[0].tanh() + 1, result[1]


def steer_input(module, args):
    return args[0].tanh() + 1, *args[1:]


def steer_gradient(module, gradients, *_):
    module.calls.append(1)


def patched(stock):
    def forward(*args, **kwargs):
        y, state = stock(*args, **kwargs)
        return y.tanh() + 1, state

    return forward


@contextmanager
def subclassed(module):
    kind = type(module)
    module.__class__ = type("Mine", (kind,), {"forward": patched(kind.forward)})
    yield
    module.__class__ = kind


def only_for(module, hook):
    def steer_one(called, *args):
        return hook(called, *args) if called is module else None

    return steer_one


def patch_forward(owner):
    return mock.patch.object(owner, "forward", patched(owner.forward))


#: Each is a context manager, with what an error must say of it.
OWN = {
    "forward": (lambda x: x.register_forward_hook(steer), "hook steer"),
    "pre": (lambda x: x.register_forward_pre_hook(steer_input), "hook steer_input"),
    "instance": (patch_forward, "forward"),
    "class": (lambda x: patch_forward(type(x)), "forward|recurrent form"),
    "subclass": (subclassed, "Mine"),
}
GLOBAL = {
    "global": (lambda x: every_module.register_module_forward_hook(only_for(x, steer)), "hook"),
    "global pre": (
        lambda x: every_module.register_module_forward_pre_hook(only_for(x, steer_input)),
        "global hook steer_one",
    ),
}
BACKWARD = "register_full_backward_hook", "register_full_backward_pre_hook"


@each_place
@pytest.mark.parametrize("change", OWN)
@torch.no_grad()
def test_a_twin_refuses_what_was_written_for_sequences(kind, path, change):
    (model, context), x = model_and_context(kind), torch.randn(2, 3, WIDTH)
    twin, (apply, cause) = to_recurrent(model), OWN[change]
    expected, state = steps(twin, x, *context)
    with apply(model.get_submodule(path)):
        with pytest.raises(TypeError, match=cause):
            to_recurrent(model)
        with pytest.raises(TypeError, match=cause):
            twin(x[:, 0], *context, state=state)
        with pytest.raises(TypeError, match=cause):
            twin.prefill(x, *context)
    assert_close(steps(twin, x, *context)[0], expected)


@each_place
@pytest.mark.parametrize("register", BACKWARD)
def test_a_twin_refuses_a_backward_hook_only_with_gradients(kind, path, register):
    (model, context), x = model_and_context(kind), torch.randn(2, 3, WIDTH)
    twin = to_recurrent(model)
    expected = steps(twin, x, *context)
    getattr(model.get_submodule(path), register)(steer_gradient)
    with torch.no_grad():
        assert_close(steps(twin, x, *context), expected)
    with pytest.raises(TypeError, match=f"{path or 'model'} has the hook steer_gradient"):
        twin(x[:, 0], *context)


@each_place
@pytest.mark.parametrize("change", OWN | GLOBAL)
@torch.no_grad()
def test_prefill_equals_the_steps(kind, path, change):
    (model, context), x = model_and_context(kind), torch.randn(2, 4, WIDTH)
    twin, (apply, cause) = to_recurrent(model), (OWN | GLOBAL)[change]
    before, module = steps(twin, x, *context)[0], twin.get_submodule(path)
    module.path = path
    with apply(module):
        expected = steps(twin, x, *context)
        assert not torch.allclose(expected[0], before, atol=1e-4)
        assert_close(twin.prefill(x, *context), expected)
        start = twin.prefill(x[:, :2], *context)[1]
        assert_close(twin.prefill(x[:, 2:], *context, state=start)[1], expected[1])
        if "cross" not in path:  # That reads each token alone, padding or not.
            with pytest.raises(ValueError, match=f"({cause}).*padded"):
                twin.prefill(x, *context, length_mask=LengthMask([4, 2]))
    assert_close(twin.prefill(x, *context)[0], before)


@each_place
def test_a_hook_finds_its_arguments_where_a_step_has_them(kind, path):
    (model, context), x = model_and_context(kind), torch.randn(2, 2, WIDTH)
    twin, seen = to_recurrent(model), []
    twin.get_submodule(path).register_forward_pre_hook(
        lambda _, args, kwargs: seen.append((args[0].shape, path and (len(args), set(kwargs)))),
        with_kwargs=True,
    )
    steps(twin, x, *context), twin.prefill(x, *context)
    assert len(seen) == 4 and seen[:2] == seen[2:]


@each_place
def test_a_parts_own_prefill_runs_its_hook(kind, path):
    (model, context), x = model_and_context(kind), torch.randn(2, 3, WIDTH)
    twin = to_recurrent(model)
    module = twin.get_submodule(path)
    with mock.patch.object(
        type(module), "prefill", autospec=True, side_effect=type(module).prefill
    ) as spy:
        twin.prefill(x, *context)
    (_, *args), kwargs = spy.call_args
    before, module.path = module.prefill(*args, **kwargs)[0], path
    module.register_forward_hook(steer)
    assert_close(module.prefill(*args, **kwargs)[0], before.tanh() + 1)


@pytest.mark.filterwarnings("ignore:For backward hooks to be called")
@pytest.mark.parametrize("path", ENCODER)
@pytest.mark.parametrize("register", BACKWARD)
def test_prefill_runs_a_backward_hook(path, register):
    twin, x = to_recurrent(encoder("delta")), torch.randn(2, 3, WIDTH, requires_grad=True)
    module = twin.get_submodule(path)
    module.calls = []
    getattr(module, register)(steer_gradient)
    twin.prefill(x)[0].sum().backward()
    assert len(module.calls) == 3


def test_an_overridden_prefill_is_never_run_around_the_steps():
    class Doubled(RecurrentLinearAttention):
        def forward(self, q, k, v, state=None):
            return super().forward(q, k, 2 * v, state)

        def prefill(self, q, k, v, state=None):
            return super().prefill(q, k, 2 * v, state)

    twin, x = to_recurrent(encoder("causal-linear")), torch.randn(2, 3, WIDTH)
    inner = twin.layers[0].attention.inner_attention = Doubled(6)
    assert_close(twin.prefill(x), steps(twin, x))
    inner.path = "inner"
    inner.register_forward_hook(steer)
    assert_close(twin.prefill(x), steps(twin, x))
    with pytest.raises(ValueError, match="hook steer, which its overridden prefill"):
        inner.prefill(*torch.randn(3, 2, 3, 4, 6))


def test_counting_operations_leaves_prefill_parallel():
    twin, x = to_recurrent(encoder()), torch.randn(2, 4, WIDTH)
    expected = twin.prefill(x, length_mask=LengthMask([4, 2]))
    with FlopCounterMode(display=False):
        assert_close(twin.prefill(x, length_mask=LengthMask([4, 2])), expected)


@pytest.mark.slow
@torch.no_grad()
def test_compilers_drop_neither_a_hook_nor_a_change():
    model = encoder(n_layers=1, rotary=True, rotary_scaling={"rope_type": "default"})
    twin, x, attention = to_recurrent(model), torch.randn(2, WIDTH), model.layers[0].attention
    state = twin.prefill(torch.randn(2, 5, WIDTH))[1]
    compiled = torch.compile(twin, fullgraph=True, backend="eager")
    compiled(x, state)
    attention.rotary_scaling = {"rope_type": "linear", "factor": 4.0}
    with pytest.raises(RuntimeError, match="Call the twin once more"):
        torch.export.export(twin, (x, state))
    assert_close(compiled(x, state), to_recurrent(model)(x, state))
    attention.register_forward_hook(steer)
    for call in compiled, lambda *x: torch.export.export(twin, x):
        with pytest.raises(RuntimeError, match="hook steer"):
            call(x, state)


def test_a_pickle_does_not_shed_a_hook():
    twin = to_recurrent(model := encoder())
    model.layers[0].register_forward_hook(steer)
    with pytest.raises(TypeError, match="hook steer"):
        pickle.loads(pickle.dumps(twin))(torch.randn(2, WIDTH))
