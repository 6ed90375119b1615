"""An int8 weight errs by about 1%, whatever the units of its rows and columns. And its versions."""

import pytest
import torch

from fast_transformers.backends import int8 as formats
from fast_transformers.functional import int8

UNITS = torch.logspace(-4, 4, 200)


def errors(weight, x):
    """Of each output, as a share of its size."""
    expected = x.double() @ weight.double().t()
    found = int8.linear(x, formats.pack(weight), None, weight.shape)
    return (found - expected).norm(dim=0) / expected.norm(dim=0)


def changed(weight, where, value):
    weight[where] = value
    return weight


KINDS = {
    "columns in their units": lambda w, x: (w / UNITS, x * UNITS),
    "one column in its unit": lambda w, x: (
        w / UNITS.where(UNITS == 1e4, 1),
        x * UNITS.where(UNITS == 1e4, 1),
    ),
    "sparse columns in their units": lambda w, x: (w * (w.abs() > 1.5) / UNITS, x * UNITS),
    "rows in their units": lambda w, x: (w * UNITS[:, None], x),
    "both": lambda w, x: (w * UNITS[:, None] / UNITS, x * UNITS),
    "one large row": lambda w, x: (changed(w, 0, w[0] * 1e6), x),
    "one large entry": lambda w, x: (changed(w, (0, 0), 1e5), x),
    "a dead column": lambda w, x: (changed(w, (..., 0), 0), changed(x, (..., 0), 1e9)),
    "a constant column": lambda w, x: (changed(w, (..., 0), 1), x),
    "a tiny column": lambda w, x: (changed(w, (..., 0), w[:, 0] * 1e-20), x),
    "a column that few rows use": lambda w, x: (changed(w, (slice(5, None), 0), 1e-9), x),
    "an identity": lambda w, x: (torch.eye(200), x),
    "one row": lambda w, x: (w[:1], x),
    "two rows": lambda w, x: (w[:2], x),
    "one column": lambda w, x: (w[:, :1], x[:, :1]),
    "tiny weights": lambda w, x: (w * 1e-25, x),
    "huge weights": lambda w, x: (w * 1e25, x),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_output_keeps_its_precision(kind):
    assert errors(*KINDS[kind](torch.randn(200, 200), torch.randn(100, 200))).max() < 0.03


def test_what_all_rows_share_costs_nothing():
    """As in GPT-2's head: a channel is huge, and its column nearly constant."""
    weight, x = torch.randn(500, 128), torch.randn(20, 128)
    weight[:, 7], x[:, 7] = 3 + weight[:, 7] / 500, 500
    found = int8.linear(x, formats.pack(weight), None, weight.shape)
    found, expected = (y - y.mean(1, keepdim=True) for y in (found, x @ weight.t()))
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("rows", [slice(0, 1), slice(3, None), slice(None)], ids=str)
def test_zeros_stay_zeros(rows):
    weight = torch.randn(40, 70) + 5
    weight[rows], weight[:, 3] = 0, 0
    found = formats.unpack(formats.pack(weight), torch.arange(40), 70)
    assert not found[weight == 0].any() and (found - weight).norm() <= 0.01 * weight.norm()


def test_the_bytes_depend_on_the_values_alone():
    weight = torch.randn(300, 500).bfloat16()
    packed = formats.pack(weight)
    with torch.autocast("cpu"):
        assert torch.equal(formats.pack(weight.float().t().contiguous().t()), packed)
    assert formats.pack(weight.to("meta")).shape == packed.shape


def first_version(weight):
    """The bytes, and how they were multiplied."""

    def mixed(x, growth):
        x = formats.padded(x)
        return formats._spread(x * (formats._signs(x) / growth))

    whole, scales = formats.rounded(mixed(weight, 9))
    lines = torch.cat([(whole + 128).byte(), scales.view(torch.uint8)], 1)

    def multiply(x):
        x, x_scales = formats.rounded(mixed(x, 64), in_pairs=True)
        return (x.long() @ whole.long().t()).float() * x_scales * scales.t()

    return lines.view(len(weight) // 16, 16, -1, 4).transpose(1, 2).contiguous(), multiply


def test_version_1_gives_the_results_that_it_gave(kernels):
    (old, multiply), x = first_version(torch.randn(32, 570)), torch.randn(9, 570)
    x[0, 0] = 1000  # Version 2 would round this row twice.
    new = formats.upgraded(old, (32, 570))
    assert torch.equal(int8.linear(x, new, None, (32, 570)), multiply(x))
    assert formats.upgraded(new, (32, 570)) is new
    assert formats.upgraded(old.to("meta"), (32, 570)).shape == new.shape


def test_other_bytes_are_refused():
    packed = formats.pack(torch.randn(32, 64))
    for foreign in packed.char(), packed.flip(0), packed[:, 2:], packed[:0], torch.ones(32, 64):
        with pytest.raises(ValueError, match="not the int8 form"):
            formats.upgraded(foreign, (32, 64))
    packed[-1, -1, -1, -1] += 1
    for newer in packed, packed.flatten()[5:]:
        with pytest.raises(ValueError, match=r"has format 3, but .* Upgrade"):
            formats.upgraded(newer, (32, 64))
