"""The faster routes around Linears and norms give the modules' results, and give way."""

from copy import deepcopy
from itertools import product

import pytest
import torch
from backends.native.harness import guarded, spying
from model_helpers import WIDTH, encoder
from torch import nn
from torch.nn import functional
from torch.nn.functional import gelu, relu, silu
from torch.nn.utils import parametrizations, prune

from fast_transformers import _operators, use_backend
from fast_transformers._layers.dense import normalize, project
from fast_transformers.backends import native
from fast_transformers.backends.calls import Linear
from fast_transformers.backends.native import _dense, _library
from fast_transformers.backends.portable import geglu, swiglu, tanh_gelu
from fast_transformers.functional.dense import activate, gated, linear

each_build = pytest.mark.parametrize("kernels", _library.supported_builds(), indirect=True)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def launched(launched):
    """Here the kernels start from outputs full of NaN."""
    with spying(lambda _, fields: fields["y"].fill_(torch.nan)):
        yield launched


@pytest.fixture
def any_size(monkeypatch):
    for module in native, _dense:
        monkeypatch.setattr(module, "outruns_torch", lambda x, weight: True)


def assert_close(got, expected):
    """Within one rounding of the exact result, and the error of float32 sums."""
    rtol = 1e-5 + torch.finfo(got.dtype).eps / 2
    torch.testing.assert_close(
        got.double(), expected.double(), rtol=rtol, atol=1e-5, equal_nan=True
    )


def multiplied(x, weight, bias=None, activation="none"):
    return native.linear(Linear(x, weight, bias, None, activation))[0]


def exactly(module, x):
    return deepcopy(module).double()(x.double())


@each_build
@each_dtype
@pytest.mark.parametrize(("width", "outputs"), [(1, 2), (25, 14), (64, 66), (325, 530)])
def test_few_rows_take_one_kernel(kernels, launched, width, outputs, dtype):
    module = nn.Linear(width, outputs, bias=outputs != 14, dtype=dtype)
    shapes = [(), (0,), (1,), (2,), (2, 2), (7,), (15,), (16,), (17,), (32,)]
    cases = list(product(shapes, [None, relu, gelu, tanh_gelu, silu, swiglu, geglu, torch.sigmoid]))
    for rows, activation in cases:
        x = torch.randn(*rows, 2 * width, dtype=dtype)
        x = x[..., ::2] if activation is relu else x[..., :width]
        expected = exactly(module, x)
        assert_close(
            project(module, x, activation), activation(expected) if activation else expected
        )
    assert launched == ["linear"] * len(cases)


@each_build
@each_dtype
@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 3, 2),
        (2, 64, 96),
        (6, 43, 2310),
        (33, 40, 70),
        (48, 512, 96),
        (130, 257, 600),
        (601, 530, 38),
        (300, 9, 540),
    ],
)
def test_a_product_in_every_layout(kernels, sizes, dtype):
    rows, width, outputs = sizes
    x, bias = torch.randn(rows, width, dtype=dtype), torch.randn(2 * outputs, dtype=dtype)[::2]
    weight = (torch.randn(outputs, width) / width**0.5).to(dtype)
    expected = functional.linear(x.double(), weight.double(), bias.double())
    layouts = [lambda m: m, lambda m: m.T.contiguous().T, lambda m: torch.stack([m, m], 2)[..., 0]]
    for left, right in product(layouts, layouts):
        assert_close(multiplied(left(x), right(weight), bias), expected)
    assert_close(multiplied(x, weight, bias, "swiglu"), swiglu(expected))
    repeated = x[:1, :1].expand_as(x)
    assert_close(multiplied(repeated, weight), repeated.double() @ weight.double().T)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("rows", [5, 40, 700])
def test_rows_and_threads_do_not_change_a_result(rows):
    x, weight, threads = torch.randn(rows, 300), torch.randn(200, 300), torch.get_num_threads()
    expected = multiplied(x, weight)
    x[1] = expected[1] = torch.nan
    try:
        for count in 1, 3, 7:
            torch.set_num_threads(count)
            got = multiplied(x, weight)
            torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("build", "pair_dots", "intel", "routes"),
    [
        ("baseline", False, False, "torch torch torch torch"),
        ("avx2", False, False, "kernel kernel kernel kernel"),
        ("avx2", False, True, "torch kernel kernel torch"),
        ("avx512", True, False, "kernel torch kernel kernel"),
        ("avx512", True, True, "torch torch torch torch"),
    ],
)
def test_the_processor_chooses_the_route(monkeypatch, build, pair_dots, intel, routes):
    monkeypatch.setattr(_library.active(), "name", build)
    monkeypatch.setattr(_library.active(), "has_pair_dots", pair_dots)
    monkeypatch.setattr(_library, "is_intel", lambda: intel)
    squares = [torch.empty(256, 256, dtype=dtype) for dtype in DTYPES]
    found = [_dense.outruns_torch(x, x) for x in [*squares, squares[0].T]]
    assert found == [route == "kernel" for route in routes.split()]
    assert all(_dense.outruns_torch(x[:32], x) for x in squares)


def test_the_route_through_torch(monkeypatch):
    x, weight, bias = torch.randn(2, 40, 8), torch.randn(8, 6).T, torch.randn(12)[::2]
    x[0, 0, 0] = torch.nan
    expected = functional.linear(x, weight, bias)
    monkeypatch.setattr(_dense, "outruns_torch", lambda x, weight: False)
    for activation in relu, gelu, swiglu:
        assert_close(multiplied(x, weight, bias, activation.__name__), activation(expected))


def test_linear_takes_whatever_torch_s_does(launched):
    x, weight, bias = torch.randn(2, 3, 256), torch.randn(256, 256) / 16, torch.randn(256)
    for arguments in [
        (x, weight[0], None),
        (x, torch.stack([weight, weight], 2)[..., 0], bias),
        (x, weight, bias[:1]),
        (x.double(), weight.double(), None),
        (x[0], weight.to_sparse(), None),
        (x.long(), weight.long(), None),
    ]:
        assert torch.equal(linear(*arguments), functional.linear(*arguments))
    assert not launched
    for matrix in weight, weight.T:
        assert_close(linear(x, matrix, bias), functional.linear(x, matrix, bias))
    assert launched == ["linear"] * 2


@pytest.mark.parametrize(("tuned", "size"), [(True, 256), (False, 16)])
def test_linear_leaves_torch_what_it_does_as_fast(launched, monkeypatch, tuned, size):
    monkeypatch.setattr(_dense, "torch_is_tuned", lambda dtype: tuned)
    x, weight = torch.randn(64, size), torch.randn(size, size)
    assert torch.equal(linear(x, weight), functional.linear(x, weight))
    assert not launched


@pytest.mark.parametrize("rows", [3, 300])
def test_nan_survives_the_activation(rows):
    linear, x = nn.Linear(256, 256), torch.randn(256, rows).T
    x[1, 5] = torch.nan
    assert_close(project(linear, x, relu), relu(linear(x)))


@pytest.mark.parametrize("activation", [relu, gelu, silu, torch.sigmoid])
def test_activations_far_from_zero(activation):
    module, x = nn.Linear(1, 1, bias=False), torch.tensor([0, 1e-9, 9, 87, 89, 200, 1e30])
    module.weight.fill_(1)
    x = torch.cat([x, -x])[:, None]
    assert_close(project(module, x, activation), activation(x.double()))


@each_build
def test_gelu_everywhere(kernels, launched):
    x = torch.linspace(-8, 8, 1 << 17).view(-1, 128)
    error = (activate(x, "gelu").double() - gelu(x.double())).abs()
    assert launched == ["activate"]
    assert (error <= 4e-7 * x.abs()).all()
    x[0, :4] = torch.tensor([torch.nan, torch.inf, 3e38, -3e38])
    expected = torch.tensor([torch.nan, torch.inf, 3e38, 0])
    torch.testing.assert_close(activate(x, "gelu")[0, :4], expected, equal_nan=True)


NORMS = [
    lambda width: nn.LayerNorm(width, eps=0.1),
    lambda width: nn.LayerNorm(width, bias=False),
    lambda width: nn.LayerNorm(width, elementwise_affine=False),
    lambda width: nn.RMSNorm(width, eps=0.1),
    lambda width: nn.RMSNorm(width, eps=1e-6, elementwise_affine=False),
]


@each_build
@each_dtype
@pytest.mark.parametrize("shape", [(7,), (0, 8), (40000, 1), (3, 700, 25), (70, 512)])
def test_norms(kernels, launched, shape, dtype):
    x, update = (torch.randn(shape) + 9).to(dtype), torch.randn(shape, dtype=dtype)
    if x.dim() > 1:
        x.view(-1)[-1:] = torch.nan
    for make in NORMS:
        norm = make(shape[-1]).to(dtype)
        for parameter in norm.parameters():
            parameter.normal_()
        assert_close(normalize(norm, x), exactly(norm, x))
        assert_close(normalize(norm, x, update), exactly(norm, x.double() + update))
    assert launched == ["norm"] * 2 * len(NORMS)


@each_dtype
def test_rms_norm_s_default_epsilon(dtype):
    norm, x = nn.RMSNorm(8, dtype=dtype), torch.randn(2, 8, dtype=dtype) * 1e-3
    torch.testing.assert_close(normalize(norm, x), norm(x))


def test_other_norms_and_sums_go_to_the_module(launched):
    x = torch.randn(4, 4)
    for norm in nn.LayerNorm((4, 4), elementwise_affine=False), nn.BatchNorm1d(4):
        assert torch.equal(normalize(norm, x), norm(x))
    norm = nn.LayerNorm(4)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        normalize(nn.LayerNorm(5, elementwise_affine=False), x)
    assert not launched
    assert_close(normalize(norm, x, x[0]), norm(x + x[0]))


@each_dtype
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "normalization": "rms"}])
@pytest.mark.parametrize("activation", [relu, gelu, tanh_gelu, silu, swiglu, geglu])
def test_a_feed_forward_branch_is_three_kernels(launched, activation, options, dtype):
    block = encoder(
        activation="swiglu" if activation in (swiglu, geglu) else "relu", **options
    ).layers[0]
    block.to(dtype).activation = activation
    block._feed_forward(block.norm2, torch.randn(2, WIDTH, dtype=dtype))
    assert sorted(launched) == ["linear", "linear", "norm"]


def test_a_result_may_be_changed_in_place_under_autograd():
    x, learned = torch.randn(2, 3, 8), torch.zeros(8, requires_grad=True)
    results = project(nn.Linear(8, 8), x), normalize(nn.LayerNorm(8), x)
    with torch.enable_grad():
        sum(y.add_(learned).sum() for y in results).backward()
    assert (learned.grad == 12).all()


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


def test_the_portable_back_end_runs_no_kernel(launched):
    linear, x = nn.Linear(8, 8), torch.randn(2, 8)
    with use_backend("portable"):
        assert torch.equal(project(linear, x), linear(x))
    assert not launched


def test_wrong_input_gets_torch_s_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        project(nn.Linear(8, 8), torch.randn(2, 9))
    with pytest.raises(RuntimeError, match="dtype"):
        project(nn.Linear(8, 8), torch.randn(2, 8).double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 70, 5), (130, 16, 333), (70, 300, 16)], ids=str)
def test_a_product_adds_its_addend(kernels, shape, dtype):
    rows, width, outputs = shape
    x, weight = torch.randn(rows, width).to(dtype), (torch.randn(outputs, width) / 8).to(dtype)
    addend = torch.randn(outputs, rows).to(dtype).t()
    with guarded():
        (y,) = _operators.linear(Linear(x, weight, None, addend))
    expected = x.double() @ weight.double().t() + addend
    assert (y - expected).abs().max() < 8 * max(torch.finfo(dtype).eps, 1e-6)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
@torch.enable_grad()
def test_a_gate_and_its_gradients(kernels, activation):
    inputs = [torch.randn(333, 100).t().requires_grad_() for _ in range(2)]
    gradient = torch.randn(100, 333)
    with guarded() as launched:
        y = gated(*inputs, activation)
        found = torch.autograd.grad(y, inputs, gradient)
    assert launched == ([] if kernels == "portable" else ["activate", "activate_backward"])
    expected = getattr(torch.nn.functional, activation)(inputs[0]) * inputs[1]
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(found, torch.autograd.grad(expected, inputs, gradient))
