"""Every configuration is right, and timing them leaves no trace in the results."""

from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import oracles
import pytest
import torch
from backends.triton.cases import assert_matches, check_scan, moved, scan_arguments, swept
from backends.triton.test_hardware import bfloat16_on

from fast_transformers import use_backend
from fast_transformers.functional import delta_attention, softmax_attention


@contextmanager
def last_is_fastest():
    """Tunes on any device, by a clock that favours the later configuration. Gives the choices."""
    from fast_transformers.backends.triton import _launch

    clock = count(0, -1)

    def time(run, quantiles):
        run()
        return [next(clock)] * len(quantiles)

    with patch.multiple(_launch, tunes=lambda device: True, _time=time, _fastest={}):
        yield _launch._fastest


@pytest.mark.parametrize("rule", swept(["causal", "decayed", "decayed delta"], "decayed delta"))
def test_scan(device, rule):
    with bfloat16_on(device), last_is_fastest() as chosen:
        check_scan(device, scan_arguments(rule, (1, 9, 9, 1, 1, 64, 40), torch.bfloat16))
    assert {"walk", "read", "weigh"} <= {kind[0] for kind in chosen}


def test_softmax(device):
    inputs = oracles.random_qkv(1, 35, 35, 1, 1, 8, 8, torch.float16)
    with last_is_fastest() as chosen:
        functions = softmax_attention, oracles.softmax_attention
        assert_matches(device, *functions, **inputs, causal=True, sinks=torch.ones(1))
    assert {kind[0] for kind in chosen} == {"attend", "query_gradients", "key_gradients"}


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_the_interpreter_is_never_timed(device):
    from fast_transformers.backends.triton import _launch

    assert not _launch.tunes(torch.device("cuda"))


@pytest.mark.gpu
def test_a_tuned_call_repeats_itself_and_never_waits():
    sizes = 1, 2048, 2048, 16, 16, 128, 128
    arguments = moved(scan_arguments("decayed delta", sizes, torch.bfloat16), "cuda")
    with use_backend("triton"):
        first = oracles.evaluate(delta_attention, arguments)
        torch.cuda.set_sync_debug_mode("error")
        try:
            second = oracles.evaluate(delta_attention, arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
