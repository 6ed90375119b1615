"""Softmax multiplies bfloat16 as floats, as pairs, or on the matrix unit: all that this CPU can."""

from functools import partial

import oracles
import pytest
import torch
from backends.native.harness import spying
from oracles import random_qkv
from torch.nn.functional import scaled_dot_product_attention

from fast_transformers import functional, use_backend
from fast_transformers.backends.native import _library, _softmax

softmax_attention = functional.softmax_attention.__wrapped__  # A plan would keep its first way.
check = partial(oracles.assert_matches, softmax_attention, oracles.softmax_attention)
BUILD = _library.active()
# The kernel's fields `paired` and `on_matrix_unit`.
WAYS = {"floats": (False, False)}
if BUILD.has_pair_dots:
    WAYS["pairs"] = True, False
if BUILD.has_matrix_unit:
    WAYS["matrix unit"] = True, True


@pytest.fixture(params=WAYS)
def way(request, monkeypatch):
    """Forces each way in turn, and fails if a forward pass took another."""
    paired, on_unit = wanted = WAYS[request.param]
    taken = set()

    def see(kernel, fields):
        if kernel == "softmax":
            taken.add((fields["paired"], fields["on_matrix_unit"]))

    monkeypatch.setattr(_softmax, "_gains_by_pairs", lambda build: paired)
    monkeypatch.setattr(_library.active(), "has_matrix_unit", on_unit)
    with use_backend("native"), spying(see):
        yield
    assert taken == {wanted}


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (37, 5)}], ids=["all", "causal", "window"]
)
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 128, 128, 2, 1, 64, 64),
        (2, 17, 1, 1, 1, 2, 1),
        (1, 33, 31, 2, 2, 30, 17),
        (1, 49, 97, 1, 1, 34, 33),
        (1, 150, 163, 2, 1, 80, 48),
        (1, 70, 65, 1, 1, 256, 130),
    ],
    ids=str,
)
def test_whole_and_ragged_squares(way, sizes, options):
    check(**random_qkv(*sizes, torch.bfloat16), **options)


@pytest.mark.parametrize("length", [45, 77])
def test_what_the_last_sample_left_in_the_buffers_is_not_read(way, threads, length):
    threads(1)
    inputs = random_qkv(2, length, 64, 1, 1, 20, 20, torch.bfloat16)
    key_mask = torch.arange(64) < torch.tensor([[64], [21]])
    expected = softmax_attention(**inputs, key_mask=key_mask)[1]
    for x in inputs.values():
        x[0] = torch.nan
    assert torch.equal(softmax_attention(**inputs, key_mask=key_mask)[1], expected)


def test_taking_turns_with_torch_changes_nobody_s_result(way):
    q, k, v = torch.randn(3, 1, 200, 4, 64).bfloat16()

    def results():
        theirs = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))
        return theirs, q.flatten(0, 2) @ k.flatten(0, 2).T, softmax_attention(q, k, v)

    torch.testing.assert_close(results(), results(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("pair_dots", "matrix_unit", "intel", "paired"),
    [
        (False, False, False, False),
        (True, False, False, True),
        (True, False, True, False),
        (True, True, True, True),
    ],
)
def test_the_processor_chooses_the_way(monkeypatch, pair_dots, matrix_unit, intel, paired):
    build = _library.active()
    monkeypatch.setattr(build, "has_matrix_unit", matrix_unit)
    monkeypatch.setattr(build, "has_pair_dots", pair_dots)
    monkeypatch.setattr(_library, "is_intel", lambda: intel)
    assert _softmax._gains_by_pairs(build) is paired
