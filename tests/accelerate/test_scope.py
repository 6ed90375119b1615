"""Where routing holds, and what goes on working around it."""

import copy
import inspect
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as under_another_name
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fast_transformers import accelerate
from fast_transformers._support.torch_internals.modes import function_modes
from fast_transformers._support.torch_internals.modules import REPLICATE
from fast_transformers.backends import native
from fast_transformers.builders import TransformerEncoderBuilder

pytestmark = pytest.mark.usefixtures("any_size")


def attend(x, dropout=0.0):
    x = x.unflatten(2, (2, -1)).transpose(1, 2)
    return under_another_name(x, x, x, dropout_p=dropout).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, width=8, dropout=0.0):
        super().__init__()
        self.linear, self.dropout = nn.Linear(width, width), dropout

    def forward(self, x):
        return x + attend(self.linear(x), self.dropout)


class Calls(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x):
        return self.function(x) if self.inner is None else self.function(self.inner, x)


@pytest.fixture
def x():
    return torch.randn(2, 5, 8, requires_grad=True)


def results(model, x):
    y = model(x)
    return y, torch.autograd.grad(y.square().mean(), [x, *model.parameters()])


def test_results_gradients_state_and_removal(x, ran):
    model = nn.Sequential(Block(), Block())
    expected, state = results(model, x), model.state_dict()
    attributes = [set(vars(module)) for module in model.modules()]
    with accelerate(model) as handle:
        assert_close(results(model, x), expected)
        assert_close(model.state_dict(), state, atol=0, rtol=0)
        assert list(inspect.signature(model[0].forward).parameters) == ["x"]
        attend(x), Block()(x)
        assert ran["softmax"] == 2
    handle.remove()
    model(x)
    assert ran["softmax"] == 2
    assert [set(vars(module)) for module in model.modules()] == attributes


@torch.no_grad()
def test_dense_layers_and_functions(ran, use_own_products):
    use_own_products()
    linear, x = nn.Linear(512, 256), torch.randn(1, 2, 512)
    for model in linear, Calls(lambda x: nn.functional.linear(x, linear.weight, bias=linear.bias)):
        expected = model(x)
        with accelerate(model):
            assert_close(model(x), expected)
    assert ran["linear"] == 2


def test_dense_layers_stay_untouched_where_torch_is_as_fast(monkeypatch):
    monkeypatch.setattr(native, "torch_is_tuned", lambda dtype: dtype is torch.float32)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).bfloat16())
    handle = accelerate(model)
    assert ["forward" in vars(layer) for layer in model] == [False, True]
    assert "1 × Linear: torch's products suit this processor" in str(handle)
    accelerate(model.bfloat16())
    assert all("forward" in vars(layer) for layer in model)


def test_each_handle_undoes_only_itself(x, ran):
    model = Block()
    with accelerate(model):
        accelerate(model).remove()
        model(x)
    model(x)
    assert ran["softmax"] == 1


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_nothing_on(x, error):
    def fail(*_):
        raise error

    model = nn.Sequential(Calls(lambda inner, x: inner(x), Calls(fail)))
    with accelerate(model), pytest.raises(error):
        model(x)
    assert not function_modes()


def test_threads(x, ran):
    model = Block()
    expected = model(x)
    with ThreadPoolExecutor(3) as pool:
        outsider = Calls(lambda x: pool.submit(attend, x).result())
        with accelerate(outsider):
            outsider(x)
        assert not ran
        with accelerate(model):
            assert_close(list(pool.map(model, [x] * 6)), [expected] * 6)
    assert ran["softmax"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_accelerated_and_independent(x, ran, duplicate):
    model = Block()
    expected = model(x)
    with accelerate(model):
        twin = duplicate(model)
    nn.init.zeros_(model.linear.weight)
    assert_close(twin(x), expected)
    accelerate(twin).remove()
    twin(x)
    assert ran["softmax"] == 1


def test_a_replica_for_data_parallel_runs_itself():
    model = Block()
    with accelerate(model):
        replica = getattr(model, REPLICATE)()
    assert replica.forward.__self__ is replica


def test_hooks_and_patches_before_and_after(x, ran, monkeypatch):
    model, seen = Block(), []
    model.linear.forward = before = lambda x: 2 * x
    model.linear.register_forward_hook(lambda *call: seen.append(call[2]))
    handle = accelerate(model)
    routed = model.forward
    model.forward = lambda x: -routed(x)
    expected = -(x + attend(2 * x))
    assert_close(model(x), expected)
    handle.remove()
    assert_close(model(x), expected)
    assert_close(seen, [2 * x] * 2)
    assert ran["softmax"] == 1 and model.linear.forward is before

    with accelerate(model := Block()):
        monkeypatch.setattr(nn.Linear, "forward", lambda self, x: 2 * x)
        assert_close(model(x), -expected)


class LowRank(nn.Linear):
    def __init__(self, base):
        super().__init__(base.in_features, base.out_features)
        self.load_state_dict(base.state_dict())
        self.down, self.up = nn.Linear(8, 2), nn.Linear(2, 8)

    def forward(self, x):
        return super().forward(x) + self.up(self.down(x))


def test_adapters_before_and_after(x):
    model = nn.Sequential(Block(), Block())
    model[0].linear = LowRank(model[0].linear)
    with accelerate(model):
        model[1].linear = LowRank(model[1].linear)
        nn.utils.parametrizations.weight_norm(model[0].linear.up)
        found = results(model, x)
    assert_close(found, results(model, x))


@pytest.mark.parametrize("inner", [None, False, True])
@pytest.mark.parametrize("outer", [False, True])
def test_checkpoints_repeat_the_same_dropout(x, ran, outer, inner):
    """Attention is linear in its values, so y·c must equal v·dv if the masks were the same."""
    q = torch.randn(2, 5, 8)

    def function(v):
        return under_another_name(q, q, v, dropout_p=0.5)

    def body(v):
        return function(v) if inner is None else checkpoint(function, v, use_reentrant=inner)

    model = Calls(lambda block, v: checkpoint(block, v, use_reentrant=outer), Calls(body))
    with accelerate(model):
        total = (model(x) * q).sum()
        total.backward()
    assert_close((x * x.grad).sum(), total)
    is_unseen = outer and inner is False  # Without gradients, such a checkpoint leaves no trace.
    assert ran["softmax"] == (2 if inner is None or is_unseen else 0)


def test_a_mode_of_the_user_sees_torchs_calls(x, ran):
    class Listener(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    model, seen = Block(), []
    with accelerate(model):
        with Listener():
            model(x)
        assert under_another_name in seen and ran["softmax"] == 1
        with torch.device("cpu"):
            model(x)
        assert ran["softmax"] == 2


def test_biases_are_routed_and_errors_are_torchs(x, ran):
    model = Calls(lambda x: under_another_name(x[:, 3:], x, x, causal_lower_right(2, 5)))
    expected = model(x)
    with accelerate(model):
        assert_close(model(x), expected)
        model.function = lambda x: under_another_name(x, x[..., 1:], x)
        with pytest.raises(RuntimeError):
            model(x)
    assert ran["softmax"] == 1


@torch.no_grad()
def test_our_own_models_are_not_touched_or_watched(ran):
    encoder = TransformerEncoderBuilder.from_kwargs(n_layers=1, n_heads=4).get().eval()
    holder, x = (
        Calls(lambda inner, x: (inner(x), function_modes()), encoder),
        torch.randn(1, 2, 256),
    )
    model = Calls(lambda inner, x: inner(x), holder)
    expected, stock = model(x), ran.copy()
    with accelerate(model):
        assert not any("forward" in vars(module) for module in encoder.modules())
        assert_close(model(x), expected, atol=0, rtol=0)
    assert stock["linear"] and ran == stock  # It was replayed, which a mode would prevent.


class Broken(Block):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x) * x.dim()


@pytest.mark.slow
def test_graph_breaks_and_compiled_parts(x):
    model = nn.Sequential(Broken(), nn.TransformerEncoderLayer(8, 2, 8, 0.0), Broken())
    expected = results(model, x)
    outer = Calls(lambda inner, x: inner(x), torch.compile(model, backend="eager"))
    for accelerated in model, outer:
        with accelerate(accelerated):
            assert_close(results(outer, x), expected)


def test_compilers_and_transforms(x):
    model = Calls(lambda inner, x: inner(x), Block())
    expected = model(x)
    with accelerate(model):
        assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected)
        assert_close(torch.func.vmap(model)(x[None])[0], expected)
        assert_close(torch.fx.symbolic_trace(model)(x), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_exporters(x):
    for model in Block(), nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True):
        expected = model(x)
        with accelerate(model):
            assert_close(torch.export.export(model, (x,)).module()(x), expected)
            assert_close(torch.jit.trace(model, x)(x), expected)


def test_the_report_names_what_was_left_and_why(x, ran, monkeypatch, any_processor):
    model = nn.Sequential(Block(), Block())
    handle = accelerate(model)
    model(x)
    monkeypatch.setattr("fast_transformers._accelerate.routes.limits.SMALLEST_ATTENTION", 10**6)
    model(x)
    model.double()(x.double())
    assert model.to("meta")(x.double().to("meta")).is_meta
    assert ran["softmax"] == 2
    for line in (
        "2 × Block: any attention or linear that it calls (calls: 2)",
        "because torch is as fast at this size, on this processor (calls: 2)",
        "because the dtype is torch.float64 (calls: 2)",
        "because the device is meta (calls: 2)",
        "2 × Linear",
    ):
        assert line in str(handle)
    handle.remove()
    assert "not accelerated" in str(handle)


def test_the_report_calls_no_module_that_ran_not_called(x, ran, any_processor):
    handle = accelerate(model := nn.Sequential(Calls(lambda x: x.mean(1)), Block()))
    model[0](x)
    ran_part, _, waiting = str(handle).partition("Not called yet")
    assert "1 × Calls: any attention or linear that it calls, because it ran" in ran_part
    assert "Block" in waiting and "Calls" not in waiting


def test_only_modules_can_be_accelerated():
    with pytest.raises(TypeError, match="model is a function"):
        accelerate(attend)


@pytest.mark.slow
def test_transformers_is_not_imported():
    program = (
        "import sys, torch, fast_transformers; fast_transformers.accelerate(torch.nn.Linear(1, 1));"
        "sys.exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
