"""Random calls of each rule of the scan, and comparison with the oracles on any device."""

import oracles
import pytest
import torch
from torch.utils._pytree import tree_map_only

from fast_transformers.functional import delta_attention, linear_attention

RULES = ["global", "causal", "decayed", "gated", "delta", "decayed delta", "gated delta"]


def swept(cases, *quick):
    """The cases as parameters. All but the `quick` ones are left to the sweep."""
    return [pytest.param(x, marks=() if x in quick else pytest.mark.sweep) for x in cases]


def moved(arguments, device):
    return tree_map_only(torch.Tensor, lambda x: x.to(device), arguments)


def assert_matches(device, function, oracle, **arguments):
    """The function runs on `device`, and the oracle on the CPU."""

    def on_device(**inputs):
        return moved(function(**moved(inputs, device)), "cpu")

    oracles.assert_matches(on_device, oracle, **arguments)


def scan_arguments(rule, sizes, dtype=torch.float32, *, stateful=True, **options):
    """`sizes` is (N, L, S, H, G, E, D)."""
    batch, _, keys, _, heads, width, value_width = sizes
    arguments = oracles.random_qkv(*sizes, dtype)
    if "decayed" in rule or "gated" in rule:
        channels = [width] if "gated" in rule else []
        arguments["log_decay"] = -0.1 * torch.rand(batch, keys, heads, *channels)
    rows = len(options["cu_seqlens"]) - 1 if "cu_seqlens" in options else batch
    state = torch.randn(rows, heads, width, value_width), torch.rand(rows, heads, width)
    if "delta" in rule:
        state = state[0]
        arguments |= {"beta": torch.rand(batch, keys, heads), "normalize_qk": True}
    else:
        arguments["causal"] = rule != "global"
    return arguments | ({"state": state, "return_state": True} if stateful else {}) | options


def scan_function(arguments):
    return delta_attention if "beta" in arguments else linear_attention


def check_scan(device, arguments):
    function = scan_function(arguments)
    assert_matches(device, function, getattr(oracles, function.__name__), **arguments)
