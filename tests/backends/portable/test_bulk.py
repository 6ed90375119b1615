"""However many chunks are in flight, the portable back end gives the oracle's results."""

from functools import partial

import oracles
import pytest
import torch
from backends.native import isolation
from oracles import random_qkv

from fast_transformers import use_backend
from fast_transformers.backends.portable import _scan
from fast_transformers.functional import delta_attention, linear_attention, softmax_attention

PACKED = torch.tensor([0, 1, 1, 9, 10, 30, 35, 35])


@pytest.fixture(autouse=True)
def portable():
    with use_backend("portable"):
        yield


@pytest.fixture(params=["all chunks", "two chunks a pass"])
def short_chunks(request, monkeypatch):
    monkeypatch.setattr(_scan, "_CHUNK", 4)
    if request.param == "all chunks":
        request.getfixturevalue("in_bulk")
    else:
        monkeypatch.setattr(_scan, "_CPU_ELEMENTS", 2 * 4 * 4 * 5)


@pytest.mark.parametrize(
    ("length", "packed", "stateful"), [(21, False, True), (35, True, True), (35, True, False)]
)
@pytest.mark.parametrize(
    ("rule", "decay"),
    [("global", None), *((r, d) for r in ("causal", "delta") for d in (None, (), (5,)))],
)
def test_scans(short_chunks, rule, decay, length, packed, stateful):
    arguments = random_qkv(1, length, length, 4, 2, 5, 3)
    arguments |= {"key_mask": torch.rand(1, length) < 0.8, "cu_seqlens": PACKED if packed else None}
    if decay is not None:
        log_decay = -0.3 * torch.rand(1, length, 2, *decay)
        arguments["log_decay"] = log_decay.masked_fill(log_decay < -0.29, -torch.inf)
    rows = len(PACKED) - 1 if packed else 1
    state = torch.randn(rows, 2, 5, 3), torch.rand(rows, 2, 5)
    if rule == "delta":
        pair, state = (delta_attention, oracles.delta_attention), state[0]
        arguments |= {"beta": torch.rand(1, length, 2), "normalize_qk": True}
    else:
        pair = linear_attention, oracles.linear_attention
        arguments["causal"] = rule == "causal"
    oracles.assert_matches(*pair, **arguments, state=state if stateful else None, return_state=True)


@pytest.mark.parametrize("rule", isolation.RULES)
def test_sequences_and_padding_stay_apart(in_bulk, rule):
    isolation.check_packing(rule, [3, 1, 70, 2, 0, 67, 1, 5, 60], torch.float32, [torch.nan])
    isolation.check_padding(rule, 140, torch.float32, [torch.nan])


@pytest.mark.parametrize(
    ("sizes", "restrictions"),
    [
        ((2, 100, 100), {"window": (5, 3)}),
        ((2, 130, 90), {"window": (40, 9), "causal": True, "offset": -20}),
        ((2, 70, 150), {"window": (0, 0), "offset": 100}),
        ((1, 35, 35), {"cu_seqlens": PACKED}),
        ((1, 35, 35), {"cu_seqlens": PACKED, "causal": True}),
        ((1, 180, 180), {"cu_seqlens": torch.tensor([0, 80, 83, 180]), "window": (3, 9)}),
    ],
)
@pytest.mark.parametrize("mask_axes", [None, "NHLS", "111S", "N1L1"])
def test_tiles(in_bulk, sizes, restrictions, mask_axes):
    arguments = random_qkv(*sizes, 2, 1, 4, 3) | restrictions
    if mask_axes:
        axes = dict(zip("NLS", sizes, strict=True)) | {"H": 2, "1": 1}
        mask = torch.randn([axes[axis] for axis in mask_axes])
        arguments |= {"mask": mask.masked_fill(mask < -1, -torch.inf), "softcap": 2.0}
        arguments |= {"sinks": torch.randn(2), "alibi": torch.rand(2), "return_lse": True}
        arguments["key_mask"] = torch.rand(sizes[0], sizes[2]) < 0.8
    oracles.assert_matches(softmax_attention, oracles.softmax_attention, **arguments)


@pytest.mark.parametrize(("batch", "cu_seqlens"), [(2, None), (1, torch.tensor([0, 80, 83, 180]))])
def test_tiles_drop_the_same_weights(request, batch, cu_seqlens):
    inputs = random_qkv(batch, 180, 180, 2, 1, 4, 4)

    def results():
        torch.manual_seed(3)
        attend = partial(softmax_attention, window=(7, 2), dropout=0.4, cu_seqlens=cu_seqlens)
        return oracles.evaluate(attend, inputs)

    in_blocks = results()
    request.getfixturevalue("in_bulk")
    torch.testing.assert_close(results(), in_blocks)


def test_a_query_with_only_a_sink_may_hold_nan():
    inputs = random_qkv(1, 5, 5, 1, 1, 4, 4) | {"sinks": torch.zeros(1)}
    inputs["q"][:, 0] = torch.nan
    results = oracles.evaluate(partial(softmax_attention, causal=True, offset=-1), inputs)
    assert all(x.isfinite().all() for x in results.values())
