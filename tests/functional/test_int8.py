"""The int8 kernels give the exact integer result, in every way that this processor has."""

import pytest
import torch
from backends.native.harness import BUILDS, guarded, running_on
from torch.testing import assert_close

from fast_transformers import use_backend
from fast_transformers.backends import int8 as formats
from fast_transformers.backends.native import _int8, _library
from fast_transformers.functional import int8, softmax_attention
from fast_transformers.models._sampling import Sampler

WAYS = [("portable", None), *((build, "plain") for build in BUILDS)]
WAYS += [(build, "fused") for build in BUILDS if _library.Build(build).has_byte_dots]
WAYS += [(build, "unit") for build in BUILDS if _library.Build(build).has_matrix_unit]


@pytest.fixture(params=WAYS, ids=lambda way: "-".join(map(str, way)))
def multiply(request, monkeypatch):
    build, dots = request.param
    monkeypatch.setattr(_int8, "best_dots", lambda rows: dots)

    def run(*arguments):
        with running_on(build), guarded() as ran:
            y = int8.linear(*arguments)
        assert ran[:1] == ([] if dots is None else ["int8_linear"])
        return y

    return run


def exactly(x, packed, outputs):
    whole, x_scales = formats.rounded(formats.mixed(x, is_input=True), in_pairs=True)
    weight, scales = formats.integers(packed, torch.arange(outputs))
    return (whole.long() @ weight.long().t()).float() * x_scales * scales.t()


@pytest.mark.parametrize(
    "shape", [(1, 70, 64), (2, 5, 3), (7, 130, 200), (101, 33, 384), (200, 96, 512), (0, 4, 4)]
)
def test_sums_are_exact(multiply, shape):
    rows, outputs, inputs = shape
    x, packed = torch.randn(inputs, rows).t(), formats.pack(torch.randn(outputs, inputs))
    assert torch.equal(multiply(x, packed, None, (outputs, inputs)), exactly(x, packed, outputs))


@pytest.mark.parametrize("depth", [256, formats.DEEPEST])
@pytest.mark.parametrize(
    "pair", [(1, 0), (0, 1), (1, 1), (1, -1), (63.5, 63.375), (100.51, 26.365)]
)
def test_nothing_saturates_at_the_extremes(multiply, depth, pair):
    wanted = torch.tensor([[1.0], [-1.0]]) * torch.tensor(pair).repeat(depth // 2)
    x = formats._spread(wanted) * formats._signs(wanted)  # Mixing gives `wanted` back.
    whole = formats.rounded(formats.mixed(x, is_input=True), in_pairs=True)[0]
    assert 126 <= whole[0, :2].abs().sum() <= 127
    packed = formats.pack(torch.ones(2, depth))
    packed[:, :-1, 0], packed[:, :-1, 1] = 255, 0
    assert torch.equal(multiply(x, packed, None, (2, depth)), exactly(x, packed, 2))


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
@pytest.mark.parametrize(("outputs", "dtype"), [(96, torch.float32), (10, torch.bfloat16)])
def test_bias_and_activation(multiply, activation, outputs, dtype):
    x, packed = torch.randn(9, 40).to(dtype), formats.pack(torch.randn(outputs, 40) / 6)
    bias = torch.randn(outputs).to(dtype)
    y = (
        (exactly(x, packed, outputs) + bias)
        .to(dtype if activation == "swiglu" else torch.float32)
        .float()
    )
    a, b = y.chunk(2, 1)
    expected = torch.nn.functional.gelu(y) if activation == "gelu" else a * a.sigmoid() * b
    assert_close(multiply(x, packed, bias, (outputs, 40), activation), expected.to(dtype))


def test_a_row_depends_on_nothing_else_and_outliers_spoil_little(multiply):
    x, weight = torch.randn(8, 768), torch.randn(32, 768)
    x[:, 5], weight[:, 5] = 100, 0
    x[:5] *= torch.tensor([0, 1e-20, 1e30, torch.nan, torch.inf])[:, None]
    packed = formats.pack(weight)
    y, expected = multiply(x, packed, None, (32, 768)), x.double() @ weight.double().t()
    assert not y[0].any() and y[3:5].isnan().all()
    assert torch.equal(y[7:], multiply(x[7:], packed, None, (32, 768)))
    errors = (y - expected).norm(dim=1) / expected.norm(dim=1)
    assert (errors[[1, 2, 5, 6, 7]] < 0.05).all()  # One plain scale for the row loses 23%.


def test_lookup(kernels):
    weight, tokens = torch.randn(40, 70), torch.tensor([[0, 39], [17, 17]])
    packed = formats.pack(weight)
    with guarded() as ran:
        rows = int8.lookup(tokens, packed, (40, 70), torch.empty(0))
    assert ran == ([] if kernels == "portable" else ["lookup"])
    assert torch.equal(rows.flatten(0, 1), formats.unpack(packed, tokens.flatten(), 70))
    assert (rows - weight[tokens]).norm() < 0.01 * weight[tokens].norm()


@pytest.mark.parametrize(("queries", "width"), [(1, 64), (3, 32), (1, 7), (20, 24)])
@pytest.mark.parametrize("options", [{}, {"blocks": (16, 4)}, {"softcap": 2.0}], ids=str)
def test_softmax_reads_an_int8_cache_as_it_is(kernels, queries, width, options, monkeypatch):
    q, floats = torch.randn(2, queries, 4, width), torch.randn(2, 2, 2, 600, width)
    real = torch.rand(2, 600) > 0.1
    floats = floats.where(real[:, None, :, None], torch.nan)
    rows = [int8.cache_rows(x) for x in floats]
    options = options | {"causal": True, "offset": 600 - queries, "key_mask": real}
    values = [formats.cache_values(formats.cache_rows(x), q.dtype).transpose(1, 2) for x in floats]
    if kernels != "portable":
        monkeypatch.setattr(formats, "cache_values", None)
    found = softmax_attention(q, *(x.transpose(1, 2) for x in rows), **options)
    assert_close(found, softmax_attention(q, *values, **options))
    assert (values[0].transpose(1, 2) - floats[0]).nan_to_num().abs().max() < 0.03


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(
    "options",
    [(0, None, None), (0.7, None, None), (1, 5, None), (1, None, 0.6), (2, 9, 0.5), (1, None, 0)],
)
def test_the_sampling_kernel_draws_what_the_portable_form_does(build, options):
    sampler, logits = Sampler(*options, None), 2 * torch.randn(200, 37)
    logits[:, 3] = -torch.inf
    shares = sampler.shares(200, logits.device)
    with use_backend("portable"):
        expected = sampler(logits, shares)
    logits[0, 36], logits[1, 0], logits[2], expected[:3] = torch.nan, torch.inf, -torch.inf, -1
    with running_on(build), guarded() as ran:
        assert torch.equal(sampler(logits, shares), expected)
    assert ran == ["sample"]
