"""The sharded functions against one process. Each `check_` function runs on every rank."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed.ranks import shard
from torch.testing import assert_close

from fast_transformers import distributed, functional, use_backend

CASES = {
    "softmax": ("softmax_attention", {"scale": 0.7}),
    "causal softmax": ("softmax_attention", {"causal": True}),
    "local": ("softmax_attention", {"window": (2, 1)}),
    "wide causal local": ("softmax_attention", {"window": (6, 3), "causal": True}),
    "linear": ("linear_attention", {}),
    "causal linear": ("linear_attention", {"causal": True}),
    "bare": ("linear_attention", {"causal": True, "normalize": False, "feature_map": None}),
    "decayed": ("linear_attention", {"causal": True}),
    "gated": ("linear_attention", {"causal": True}),
    "delta": ("delta_attention", {"normalize_qk": True}),
    "gated delta": ("delta_attention", {"normalize_qk": True, "scale": 0.3}),
}


def inputs(case, length, heads=(4, 2), dtype=torch.float64, keys=None):
    tokens = 2, keys or length, heads[1]
    tensors = {
        "q": torch.randn(2, length, heads[0], 4),
        "k": torch.randn(*tokens, 4),
        "v": torch.randn(*tokens, 5),
    }
    if "delta" in case:
        tensors["beta"] = torch.rand(tokens)
    if case in ("decayed", "gated", "gated delta"):
        tensors["log_decay"] = -torch.rand(*tokens, *[4] * (case == "gated")) / 3
    return {name: x.to(dtype) for name, x in tensors.items()}


def check_matches(group, case, lengths, padded=False, key_lengths=None, tolerance=1e-9, **shape):
    function, options = CASES[case]
    key_lengths = key_lengths or lengths
    whole = inputs(case, sum(lengths), keys=sum(key_lengths), **shape)
    cuts = {name: lengths if name == "q" else key_lengths for name in whole}
    key_mask = own_mask = None
    if padded:
        key_mask = torch.rand(2, sum(key_lengths)) > 0.4
        key_mask[:, : key_lengths[0]] = True
        # The first rank has no padding, and so passes no mask.
        own_mask = shard(key_mask, key_lengths, group) if dist.get_rank(group) else None
        for name in whole.keys() - {"q"}:
            whole[name][~key_mask] = torch.nan
    own = {name: shard(x, cuts[name], group).clone().requires_grad_() for name, x in whole.items()}
    whole = {name: x.requires_grad_() for name, x in whole.items()}

    expected = getattr(functional, function)(**whole, **options, key_mask=key_mask)
    output = getattr(distributed, function)(**own, **options, key_mask=own_mask, group=group)
    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    output.backward(shard(upstream, lengths, group))
    assert output.is_contiguous()
    assert_close(output, shard(expected, lengths, group), atol=tolerance, rtol=tolerance)
    for name, x in own.items():
        wanted = shard(whole[name].grad, cuts[name], group)
        assert_close(x.grad, wanted, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("lengths", [(9,), (7, 4), (5, 1, 6), (0, 8, 3), (4, 5, 0)], ids=str)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(3)
def test_outputs_and_gradients_match_one_process(ranks, case, lengths, padded):
    ranks.run(len(lengths), check_matches, case, lengths, padded)


@pytest.mark.parametrize("heads", [(1, 1), (2, 2), (5, 5), (6, 1), (8, 4)], ids=str)
@pytest.mark.parametrize("case", ["causal softmax", "linear", "gated delta"])
def test_heads_that_the_ranks_do_not_divide(ranks, case, heads):
    ranks.run(3, check_matches, case, (3, 5, 2), padded=True, heads=heads)


@pytest.mark.parametrize("case", ["softmax", "causal softmax", "linear"])
def test_keys_may_be_split_unlike_the_queries(ranks, case):
    ranks.run(3, check_matches, case, (3, 5, 2), padded=True, key_lengths=(6, 0, 7))


def check_backend(group, backend, case):
    with use_backend(backend):
        check_matches(group, case, (70, 37), padded=True, dtype=torch.float32, tolerance=2e-4)


@pytest.mark.parametrize("case", CASES)
def test_float32_on_each_back_end(ranks, backend, case):
    ranks.run(2, check_backend, backend, case)


def check_autocast(group, case):
    function, options = CASES[case]
    whole = inputs(case, 12, dtype=torch.float32)
    own = {name: shard(x, (5, 7), group) for name, x in whole.items()}
    with torch.autocast("cpu", torch.bfloat16):
        output = getattr(distributed, function)(**own, **options, group=group)
        expected = getattr(functional, function)(**whole, **options)
    assert output.dtype == torch.bfloat16
    assert_close(output, shard(expected, (5, 7), group), atol=1e-2, rtol=1.6e-2)


@pytest.mark.parametrize("case", ["softmax", "local", "linear", "gated", "gated delta"])
def test_autocast(ranks, case):
    ranks.run(2, check_autocast, case)


def numbers_sent(group, case, length):
    """By all ranks to other ranks, in a forward pass."""
    function, options = CASES[case]
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        getattr(distributed, function)(**inputs(case, length, heads=(3, 3)), **options, group=group)
    total = torch.tensor(0)
    for _, rows, _, sent, _ in (call.args for call in spy.call_args_list):
        total += (sum(sent) - sent[dist.get_rank(group)]) * rows.shape[1:].numel()
    dist.all_reduce(total, group=group)
    return total.item()


def check_traffic(group, case, short, long):
    assert [numbers_sent(group, case, length) for length in (4, 40)] == [short, long]


# The formulas of docs/distributed.md, summed over P=3 ranks, with N=2, H=G=3, E=4 and D=5.
@pytest.mark.parametrize(
    ("case", "short", "long"),
    [
        ("softmax", 2 * 2 * 4 * 3 * 18, 2 * 2 * 40 * 3 * 18),
        ("local", *[2 * 2 * 3 * 3 * 9] * 2),
        ("linear", *[2 * 2 * 3 * 4 * 12] * 2),
        ("gated", *[2 * 2 * 3 * 4 * 13] * 2),
        ("gated delta", *[2 * 2 * 3 * 4 * 14] * 2),
    ],
)
def test_only_full_softmax_sends_more_for_longer_shards(ranks, case, short, long):
    ranks.run(3, check_traffic, case, short, long)


FAULTS = {
    "heads": (lambda x: {name: t[:, :, :1] for name, t in x.items()}, r"Rank 1: q=\(2, L, 1, 4\)"),
    "batch": (lambda x: {name: t[:1] for name, t in x.items()}, r"Rank 1: q=\(1, L, 4, 4\)"),
    "width": (lambda x: x | {"v": x["v"][..., :2]}, r"v=\(2, L, 2, 2\)"),
    "dtype": (lambda x: {name: t.float() for name, t in x.items()}, "float32"),
    "gradient": (lambda x: x | {"k": x["k"].clone().requires_grad_()}, "with gradient"),
    "own shapes": (lambda x: x | {"v": x["v"][:, :2]}, "Rank 1 failed with ValueError: v is"),
    "mask": (lambda x: x | {"key_mask": torch.ones(2, 9) > 0}, "Rank 1 failed.*key_mask is"),
    "no tensor": (lambda x: x | {"q": None}, "Rank 1 failed with TypeError: q must be a tensor"),
}


def check_fault(group, case, fault):
    function, options = CASES[case]
    spoil, message = FAULTS[fault]
    own = inputs(case, 5)
    own = spoil(own) if dist.get_rank(group) == 1 else own
    with pytest.raises(ValueError, match=message):
        getattr(distributed, function)(**own, **options, group=group)
    torch.manual_seed(0)
    check_matches(group, case, (2, 3, 4))  # The group is still in step.


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("case", ["softmax", "local", "gated", "delta"])
def test_a_fault_on_one_rank_is_an_error_on_all(ranks, case, fault):
    ranks.run(3, check_fault, case, fault)


def check_different_calls(group):
    first = dist.get_rank(group) == 0
    own = inputs("softmax", 5)
    with pytest.raises(ValueError, match=r"(?s)causal=True.*causal=False"):
        distributed.softmax_attention(**own, causal=first, group=group)
    function = distributed.softmax_attention if first else distributed.linear_attention
    with pytest.raises(ValueError, match="different calls"):
        function(**own, group=group)


def test_different_options_or_functions_are_an_error(ranks):
    ranks.run(2, check_different_calls)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.linear_attention(**inputs("linear", 3))
