from functools import partial
from unittest.mock import patch

import oracles
import pytest
import torch
from backends.triton.cases import RULES, check_scan, moved, scan_arguments, scan_function, swept

from fast_transformers.functional import linear_attention


def padded(arguments):
    """Adds a key mask with holes and left padding, and puts NaN wherever it is False."""
    key_mask = torch.rand(arguments["k"].shape[:2]) < 0.7
    key_mask[0, :35] = False
    for name in arguments.keys() & {"k", "v", "log_decay", "beta"}:
        arguments[name][~key_mask] = torch.nan
    return arguments | {"key_mask": key_mask}


@pytest.mark.parametrize("rule", swept(RULES, "decayed"))
def test_several_tiles_of_grouped_heads(device, rule):
    check_scan(device, scan_arguments(rule, (1, 35, 35, 2, 1, 37, 70)))


@pytest.mark.parametrize("rule", swept(RULES, "global", "gated delta"))
def test_padding_is_never_read(device, rule):
    check_scan(device, padded(scan_arguments(rule, (2, 45, 45, 1, 1, 8, 5))))


@pytest.mark.parametrize("rule", swept(RULES, "global", "decayed delta"))
def test_packed_sequences(device, rule):
    cu_seqlens = torch.tensor([0, 1, 1, 40, 45])
    check_scan(device, scan_arguments(rule, (1, 45, 45, 1, 1, 8, 8), cu_seqlens=cu_seqlens))


@pytest.mark.parametrize("rule", swept(RULES, "causal"))
def test_single_tokens(device, rule):
    check_scan(device, padded(scan_arguments(rule, (3, 1, 1, 2, 1, 9, 33))))
    check_scan(device, scan_arguments(rule, (1, 1, 1, 2, 2, 1, 1), stateful=False))


@pytest.mark.parametrize(
    "rule", swept(["global", "causal", "gated", "decayed delta", "gated delta"], "gated")
)
def test_a_sequence_is_split_into_parts(device, rule):
    from fast_transformers.backends.triton import _launch, _scan_walk

    # Three chunks a sequence, in the mean. Rules with more terms have shorter chunks.
    chunk = 32 if rule in ("global", "causal") else 16
    length = 4 * chunk + 2 if "delta" in rule else 2 * chunk + 6
    packing = {"cu_seqlens": torch.tensor([0, 9, length])} if "delta" in rule else {}
    arguments = scan_arguments(rule, (1, length, length, 1, 1, 8, 8), **packing)
    with (
        patch.object(_scan_walk, "_FEWEST_CHUNKS_PER_PART", 1),
        patch.object(_launch, "processors", return_value=100),
        patch.object(_launch, "launch", wraps=_launch.launch) as launch,
    ):
        check_scan(device, arguments)
    assert {call.kwargs.get("parts") for call in launch.call_args_list} == {None, 3}


@pytest.mark.parametrize("rule", swept(["global", "causal", "gated", "decayed delta"], "causal"))
def test_float16(device, rule):
    check_scan(device, scan_arguments(rule, (1, 40, 40, 1, 1, 25, 16), torch.float16))


def test_sums_do_not_overflow_float16(device):
    large = torch.full((1, 40, 1, 16), 100.0, dtype=torch.float16, device=device)
    y = linear_attention(large, large, large, causal=True)
    torch.testing.assert_close(y, large)


@pytest.mark.parametrize("keys", swept([0, 2, 50], 2))
def test_more_or_fewer_keys_than_queries(device, keys):
    check_scan(device, scan_arguments("global", (2, 20, keys, 1, 1, 8, 8)))


@pytest.mark.parametrize("rule", ["global", "decayed delta"])
@pytest.mark.parametrize("sizes", [(0, 5, 5, 2, 2, 4, 4), (2, 0, 0, 2, 2, 4, 4)])
def test_empty_calls(device, rule, sizes):
    check_scan(device, scan_arguments(rule, sizes))


@pytest.mark.parametrize("stateful", swept([False, True], False))
def test_raw_features_without_normaliser(device, stateful):
    options = {"feature_map": None, "normalize": False, "stateful": stateful}
    check_scan(device, scan_arguments("decayed", (1, 40, 40, 1, 1, 8, 8), **options))


def test_delta_with_raw_keys_and_a_scale(device):
    options = {"k": torch.randn(1, 40, 1, 8) / 3, "normalize_qk": False, "scale": 0.5}
    check_scan(device, scan_arguments("delta", (1, 40, 40, 1, 1, 8, 8), stateful=False, **options))


def test_delta_with_one_key_repeated_and_beta_at_its_limits(device):
    arguments = scan_arguments("delta", (1, 40, 40, 1, 1, 8, 8))
    arguments["k"] = arguments["k"][:, :1].expand(-1, 40, -1, -1)
    arguments["beta"] = torch.tensor([1.0, 0.0, 1.9, 1.0]).repeat(10).view(1, 40, 1)
    check_scan(device, arguments)


@pytest.mark.parametrize(
    "rule", swept(["decayed", "gated", "decayed delta", "gated delta"], "gated delta")
)
def test_strong_decay_among_weak(device, rule):
    arguments = scan_arguments(rule, (1, 40, 40, 1, 1, 8, 8))
    decay = arguments["log_decay"]
    decay[torch.rand_like(decay) < 0.3] = -20.0
    decay[torch.rand_like(decay) < 0.2] = -torch.inf
    check_scan(device, arguments)


@pytest.mark.parametrize("rule", swept(["decayed", "gated"], "decayed"))
def test_gradient_of_a_strong_decay_is_right_though_tiny(device, rule):
    options = {"normalize": False, "stateful": False, "floor": 0.0}
    arguments = scan_arguments(rule, (1, 40, 40, 1, 1, 8, 8), **options)
    arguments["log_decay"].fill_(-20)
    check_scan(device, arguments)


@pytest.mark.parametrize("length", swept([1, 9], 1))
def test_any_strides(device, length):
    arguments = scan_arguments("decayed delta", (2, length, length, 2, 2, 8, 8))
    for name in "q", "beta", "state":
        arguments[name] = arguments[name].mT.contiguous().mT
    arguments["v"] = arguments["v"].transpose(0, 2).contiguous().transpose(0, 2)
    arguments["log_decay"] = torch.tensor([-0.1, -0.2]).expand(2, length, 2)
    check_scan(device, arguments)


@pytest.mark.parametrize("name", ["q", "k", "v", "log_decay"])
def test_nan_in_a_real_input_shows(device, name):
    arguments = scan_arguments("decayed", (1, 40, 40, 1, 1, 8, 8), torch.float16, stateful=False)
    arguments[name][0, 39 if name == "q" else 1] = torch.nan
    assert linear_attention(**moved(arguments, device))[0, 39].isnan().all()


@pytest.mark.parametrize(("rule", "length"), [("global", 3), ("decayed delta", 5)])
def test_results_are_whole_tensors_as_compilers_expect(device, rule, length):
    arguments = moved(scan_arguments(rule, (1, length, 5, 1, 1, 4, 4)), device)
    for name, x in oracles.evaluate(scan_function(arguments), arguments).items():
        assert x.stride() == torch.empty(x.shape).stride(), name
        assert x.untyped_storage().nbytes() == x.nbytes, name


def test_no_keys_give_zero_even_without_eps(device):
    key_mask = torch.zeros(1, 5, dtype=torch.bool, device=device)
    inputs = moved(oracles.random_qkv(1, 5, 5, 1, 1, 4, 4), device)
    results = oracles.evaluate(partial(linear_attention, key_mask=key_mask, eps=0.0), inputs)
    assert not any(x.any() for x in results.values())
