"""Whatever a program can patch with gradients on, it can with gradients off."""

import subprocess
import sys
from functools import wraps
from unittest import mock

import pytest
import torch
from model_helpers import WIDTH, encoder, steps
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from fast_transformers._support.plain import is_plain
from fast_transformers.feature_maps import ActivationFunctionFeatureMap
from fast_transformers.recurrent import attention
from fast_transformers.utils import to_recurrent

PLACES = [
    (nn.Linear, "forward"),
    (nn.Linear, "__call__"),
    (nn.Module, "_call_impl"),
    (nn.LayerNorm, "forward"),
    (nn.Dropout, "forward"),
    (functional, "linear"),
    (functional, "layer_norm"),
    (functional, "dropout"),
    (torch, "layer_norm"),
    (torch, "relu"),
    (ActivationFunctionFeatureMap, "forward"),
    (ActivationFunctionFeatureMap, "forward_keys"),
    (attention.RecurrentAttentionLayer, "forward"),
    (attention.RecurrentFullAttention, "forward"),
    (attention.RecurrentLinearAttention, "forward"),
]


def disturbed(stock, calls):
    @wraps(stock)
    def patch(*args, **kwargs):
        calls.append(1)
        y = stock(*args, **kwargs)
        return y * 1.1 + 0.1 if isinstance(y, torch.Tensor) else y

    return patch


@pytest.mark.parametrize(("owner", "name"), PLACES)
def test_a_patch_counts_without_gradients(owner, name):
    twin = to_recurrent(encoder(["causal-linear", "full"], local_context=None))
    x, long = torch.randn(2, 4, WIDTH), torch.randn(64, 33, WIDTH)

    def run():
        return steps(twin, x)[0], twin.prefill(long)[0]

    with torch.no_grad():
        before, calls = run(), []
    with mock.patch.object(owner, name, disturbed(getattr(owner, name), calls)):
        expected, count = run(), len(calls)
        with torch.no_grad():
            assert_close(run(), expected)
    assert len(calls) == 2 * count > 0
    with torch.no_grad():
        assert_close(run(), before, rtol=0, atol=0)


def test_what_breaks_the_rule_and_what_does_not():
    linear = nn.Linear(2, 2)
    for owner, name, value, stays_stock in [
        (nn.Linear, "reset_parameters", lambda self: None, True),
        (functional, "conv2d", None, True),
        (linear, "label", "first", True),
        (nn.Linear, "forward", nn.Identity.forward, False),
        (functional, "linear", torch.add, False),
        (functional, "linear", mock.Mock(), False),
        (linear, "_call_impl", torch.sin, False),
    ]:
        with mock.patch.object(owner, name, value, create=True):
            assert is_plain(linear, nn.Linear) == stays_stock, name
        assert is_plain(linear, nn.Linear)


def test_a_patch_from_before_the_import_counts():
    program = """
import torch
torch.nn.functional.linear = lambda x, weight, bias: x.new_ones(*x.shape[:-1], len(weight))
from fast_transformers.attention import AttentionLayer, LinearAttention
with torch.no_grad():
    assert (AttentionLayer(LinearAttention(2), 4, 2)(*torch.randn(3, 1, 5, 4)) == 1).all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
