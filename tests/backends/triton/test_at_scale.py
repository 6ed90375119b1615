"""Sizes that only a GPU reaches. The interpreter runs the same bodies on tiny ones."""

from functools import partial

import oracles
import pytest
import torch
from backends.triton.cases import moved, scan_arguments, scan_function

from fast_transformers import use_backend
from fast_transformers.functional import linear_attention, softmax_attention

pytestmark = pytest.mark.slow  # `-m gpu` runs them all the same.


def check(function, arguments, device):
    """The oracles' loops would take too long: the reference is the portable form in float64."""
    reference = use_backend("portable")(function)
    oracles.assert_matches(function, reference, **moved(arguments, device))


def sized(device, length, heads, width):
    """The sizes and dtype of one sequence."""
    if device == "cpu":
        return (1, 3, 3, 1, 1, 4, 4), torch.float32
    return (1, length, length, heads, heads, width, width), torch.bfloat16


@pytest.mark.parametrize(
    "rule", ["global", "causal", "decayed", "gated", "decayed delta", "gated delta"]
)
@pytest.mark.parametrize("shape", [(8200, 1, 128), (300, 16, 256)], ids=["long", "wide"])
def test_scan(device, rule, shape):
    arguments = scan_arguments(rule, *sized(device, *shape))
    check(scan_function(arguments), arguments, device)


@pytest.mark.parametrize("width", [64, 256])
def test_window(device, width):
    sizes, dtype = sized(device, 4100, 4, width)
    check(partial(softmax_attention, window=(128, 127)), oracles.random_qkv(*sizes, dtype), device)


@pytest.mark.parametrize("function", [softmax_attention, linear_attention])
def test_more_samples_than_the_short_axes_of_a_grid_hold(device, function):
    batch = 2 if device == "cpu" else 70_000
    check(partial(function, causal=True), oracles.random_qkv(batch, 2, 2, 1, 1, 4, 4), device)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [softmax_attention, linear_attention])
def test_on_a_side_stream_of_the_last_gpu(function):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    inputs = oracles.random_qkv(2, 300, 300, 2, 2, 16, 16)
    with torch.cuda.stream(torch.cuda.Stream(last)), torch.cuda.device(0), use_backend("triton"):
        check(partial(function, causal=True), inputs, last)
