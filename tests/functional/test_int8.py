"""The int8 kernels give the exact integer result, in every way that this processor has."""

from contextlib import contextmanager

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
def only(request, monkeypatch):
    """A context that forces one way, and fails unless it runs the named kernels first."""
    build, dots = request.param
    monkeypatch.setattr(_int8, "best_dots", lambda rows: dots)

    @contextmanager
    def context(*kernels):
        with running_on(build, threads=3), guarded() as ran:
            yield
        assert ran[: len(kernels)] == ([] if dots is None else [*kernels])

    return context


@pytest.fixture
def multiply(only):
    def run(*arguments):
        with only("int8_linear"):
            return int8.linear(*arguments)

    return run


@pytest.fixture
def multiply_back(only):
    def run(gradient, packed, inputs):
        x = gradient.new_ones(len(gradient), inputs, requires_grad=True)
        with only("int8_linear", "int8_linear_backward"):
            y = int8.linear(x, packed, None, (gradient.shape[1], inputs))
            return torch.autograd.grad(y, x, gradient)[0]

    return run


def in_integers(x, weight, fewest_steps):
    """x @ weight, as the product of the rounded rows and that of their remainders."""
    whole, scales = formats.rounded(x, in_pairs=True)
    is_coarse = whole.abs().mean(1, keepdim=True) < fewest_steps
    rests = formats.rounded((x - whole * scales) * is_coarse, in_pairs=True)
    return [
        (a[:, : len(weight)].long() @ weight.long()).float() * b
        for a, b in ((whole, scales), rests)
    ]


def exactly(x, packed, outputs):
    mixed, along_centre = formats.mixed(x, packed)
    weight, scales, shares = formats.integers(packed, torch.arange(outputs))
    first, second = in_integers(mixed, weight.t(), formats.fewest_steps(packed))
    return first * scales.t() + along_centre * shares.t() + second * scales.t()


def exactly_back(gradient, packed, inputs):
    weight, scales, shares = formats.integers(packed, torch.arange(gradient.shape[1]))
    sums = along_centre = 0
    for start in range(0, len(weight), formats.GRADIENT_GROUP):
        group = slice(start, start + formats.GRADIENT_GROUP)
        part, scale, share = (
            formats.padded(x[:, group]) for x in (gradient, scales.t(), shares.t())
        )
        first, second = in_integers(part * scale, weight[group], formats.GRADIENT_STEPS)
        sums = sums + first + second
        along_centre += formats.ordered_dot(part, share)
    return formats.unmixed(sums, 1.0, along_centre, packed)[:, :inputs]


def unbalanced(outputs, depth):
    """A weight whose inputs are only mixed, for a test to fill with bytes and give scales of 1."""
    blocks, lines, *line = formats.packed_shape(outputs, depth)
    old = torch.zeros(blocks - 1, lines - 1, *line, dtype=torch.uint8)
    old[:, -1] = torch.ones(1).view(torch.uint8)
    return formats.upgraded(old, (outputs, depth))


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
    packed = unbalanced(2, depth)
    whole = formats.rounded(formats.mixed(x, packed)[0], in_pairs=True)[0]
    assert 126 <= whole[0, :2].abs().sum() <= 127
    packed[0, :-2, 0], packed[0, :-2, 1] = 255, 0
    assert torch.equal(multiply(x, packed, None, (2, depth)), exactly(x, packed, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "shape", [(1, 70, 64), (2, 5, 3), (7, 530, 200), (101, 33, 384), (600, 256, 64), (0, 4, 4)]
)
def test_the_gradients_sums_are_exact(multiply_back, shape, dtype):
    rows, outputs, inputs = shape
    gradient = torch.randn(outputs, rows).t().to(dtype)
    packed = formats.pack(torch.randn(outputs, inputs) + 1)
    expected = exactly_back(gradient, packed, inputs).to(dtype)
    assert torch.equal(multiply_back(gradient, packed, inputs), expected)


@pytest.mark.parametrize("rows", [slice(5, 6), slice(None, None, 3), slice(None)], ids=str)
def test_threads_round_the_rows_that_they_all_need_together(multiply, rows):
    x, packed = torch.randn(50, 1600), formats.pack(torch.randn(100, 1600))
    x[rows, 7] = 3000
    assert torch.equal(multiply(x, packed, None, (100, 1600)), exactly(x, packed, 100))


@pytest.mark.parametrize("rows", [slice(5, 6), slice(None, None, 3), slice(None)], ids=str)
def test_a_row_with_a_spike_is_rounded_twice(multiply, multiply_back, rows):
    x, packed = torch.randn(570, 320), formats.pack(torch.randn(320, 320))
    x[rows, 7] = 3000
    weight = formats.unpack(packed, torch.arange(320), 320)
    y, gradient = multiply(x, packed, None, (320, 320)), multiply_back(x, packed, 320)
    assert torch.equal(y, exactly(x, packed, 320))
    assert torch.equal(gradient, exactly_back(x, packed, 320))
    # Of what the other channels add, which is about 18.
    assert max((y - x @ weight.t()).std(), (gradient - x @ weight).std()) < 0.3


@pytest.mark.parametrize("pair", [(1, 0), (1, 1), (1, -1), (63.5, 63.375), (100.51, 26.365)])
def test_no_gradient_saturates_at_the_extremes(multiply_back, pair):
    gradient = torch.tensor([[1.0], [-1.0]]) * torch.tensor(pair).repeat(256)
    packed = unbalanced(512, 64)
    packed[:-1, :-2, :, 0] = 255
    assert torch.equal(multiply_back(gradient, packed, 64), exactly_back(gradient, packed, 64))


def test_a_row_of_the_gradient_depends_on_nothing_else(multiply_back):
    gradient, weight = torch.randn(8, 600), torch.randn(600, 100) * torch.logspace(-3, 3, 100)
    gradient[:5] *= torch.tensor([0, 1e-20, 1e20, torch.nan, torch.inf])[:, None]
    packed = formats.pack(weight)
    found, expected = multiply_back(gradient, packed, 100), gradient.double() @ weight.double()
    assert not found[0].any() and found[3:5].isnan().all()
    assert torch.equal(found[7:], multiply_back(gradient[7:], packed, 100))
    errors, sizes = ((x / weight.std(0)).norm(dim=1) for x in (found - expected, expected))
    assert ((errors / sizes)[[1, 2, 5, 6, 7]] < 0.02).all()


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
@pytest.mark.parametrize(
    "dtypes",
    [(torch.int8, torch.int8), (torch.int16, torch.int8), (torch.int8, torch.int16)],
    ids=str,
)
def test_softmax_reads_an_int8_cache_as_it_is(
    kernels, queries, width, options, dtypes, monkeypatch
):
    q, floats = torch.randn(2, queries, 4, width), torch.randn(2, 2, 2, 600, width)
    real = torch.rand(2, 600) > 0.1
    floats = floats.where(real[:, None, :, None], torch.nan)
    rows = list(map(int8.cache_rows, floats, dtypes))
    options = options | {"causal": True, "offset": 600 - queries, "key_mask": real}
    values = [
        formats.cache_values(x, q.dtype).transpose(1, 2)
        for x in map(formats.cache_rows, floats, dtypes)
    ]
    if kernels != "portable":
        monkeypatch.setattr(formats, "cache_values", None)
    found = softmax_attention(q, *(x.transpose(1, 2) for x in rows), **options)
    assert_close(found, softmax_attention(q, *values, **options))
    error = (values[0].transpose(1, 2) - floats[0]).nan_to_num().abs().max()
    assert error < 3.8 / torch.iinfo(dtypes[0]).max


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
