"""The faster routes around Linear and LayerNorm give the modules' results, and give way."""

import pytest
import torch
from torch import nn
from torch.nn.functional import gelu, relu
from torch.nn.utils import parametrizations, prune

from fast_transformers import use_backend
from fast_transformers._projection import add_norm, project
from fast_transformers.backends.native import _library

each_build = pytest.mark.parametrize("kernels", _library.supported_builds(), indirect=True)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def without_modules(monkeypatch):
    for kind in nn.Linear, nn.LayerNorm:
        monkeypatch.setattr(kind, "__call__", lambda *_: pytest.fail("fell back to the module"))


def assert_close(got, expected):
    torch.testing.assert_close(got, expected.float(), rtol=1e-5, atol=1e-5, equal_nan=True)


@each_build
@pytest.mark.usefixtures("without_modules")
@pytest.mark.parametrize("activation", [None, relu, gelu])
@pytest.mark.parametrize("rows", [(), (0,), (1,), (7,), (2, 3), (32,)])
@pytest.mark.parametrize(("width", "outputs"), [(1, 1), (25, 7), (64, 33), (325, 530)])
def test_few_rows(kernels, width, outputs, rows, activation):
    linear, x = (
        nn.Linear(width, outputs, bias=outputs != 7),
        torch.randn(*rows, 2 * width)[..., ::2],
    )
    expected = x.double() @ linear.weight.double().T + (0 if linear.bias is None else linear.bias)
    assert_close(project(linear, x, activation), activation(expected) if activation else expected)


@pytest.mark.parametrize("rows", [3, 300])
def test_nan_survives_the_activation(rows):
    linear, x = nn.Linear(256, 256), torch.randn(256, rows).T
    x[1, 5] = torch.nan
    assert_close(project(linear, x, relu), relu(linear(x)))


@each_build
@pytest.mark.usefixtures("without_modules")
@pytest.mark.parametrize("shape", [(40000, 1), (3, 700, 25), (70, 512)])
def test_add_norm(kernels, shape):
    norm, x, update = nn.LayerNorm(shape[-1], eps=0.1), torch.randn(shape) + 9, torch.randn(shape)
    norm.weight.normal_(), norm.bias.normal_()
    x.view(-1)[-1] = torch.nan
    total = (x + update).double()
    spread = (total.var(-1, correction=0, keepdim=True) + 0.1).sqrt()
    expected = (total - total.mean(-1, keepdim=True)) / spread * norm.weight + norm.bias
    assert_close(add_norm(norm, x, update), expected)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "hook": lambda linear: linear.register_forward_hook(lambda module, x, y: y + 1),
    "pre-hook": lambda linear: linear.register_forward_pre_hook(lambda module, x: -x[0]),
    "subclass": lambda linear: setattr(linear, "__class__", Doubled),
    "replaced forward": lambda linear: setattr(linear, "forward", torch.sin),
    "parametrized": parametrizations.orthogonal,
    "pruned": lambda linear: prune.random_unstructured(linear, "weight", 0.5),
    "changed in place": lambda linear: linear.weight.data.mul_(3),
    "transposed": lambda linear: setattr(linear.weight, "data", linear.weight.T),
}


@pytest.mark.parametrize("rows", [2, 300])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_linear_is_honoured(change, rows):
    linear, x = nn.Linear(256, 256), torch.randn(rows, 256)
    before = project(linear, x)
    CHANGES[change](linear)
    assert_close(project(linear, x), linear(x))
    assert not torch.allclose(project(linear, x), before)


def test_global_hooks_autocast_and_autograd_see_the_module():
    linear, x, seen = nn.Linear(8, 8), torch.randn(2, 8), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        project(linear, x)
    assert seen == [linear]
    with torch.autocast("cpu"):
        assert project(linear, x).dtype == torch.bfloat16
    with torch.enable_grad():
        assert project(linear, x).requires_grad


def test_the_portable_back_end_runs_no_kernel(monkeypatch):
    monkeypatch.setattr(_library.Build, "run", lambda *_: pytest.fail("ran a kernel"))
    linear, x = nn.Linear(8, 8), torch.randn(2, 8)
    with use_backend("portable"):
        assert torch.equal(project(linear, x), linear(x))


def test_wrong_input_gets_torch_s_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        project(nn.Linear(8, 8), torch.randn(2, 9))
    with pytest.raises(RuntimeError, match="dtype"):
        project(nn.Linear(8, 8), torch.randn(2, 8).double())
