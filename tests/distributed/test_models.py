"""Whole models against one process: sequence parallelism, DDP and FSDP2."""

import copy

import pytest
import torch
import torch.distributed as dist
from attention.rules import OUTSIDERS, register
from distributed.ranks import shard
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from fast_transformers.builders import TransformerDecoderBuilder, TransformerEncoderBuilder
from fast_transformers.distributed import sequence_parallel
from fast_transformers.feature_maps import Favor
from fast_transformers.masking import LengthMask, TriangularCausalMask

SIZES = {
    "n_layers": 2,
    "n_heads": 4,
    "query_dimensions": 4,
    "value_dimensions": 4,
    "feed_forward_dimensions": 8,
    "dropout": 0,
    "attention_dropout": 0,
    "local_context": 5,
}
CAUSAL = ["full", "local", "causal-linear", "retention", "gated-linear", "delta"]


def encoder(attention_type, **options):
    builder = TransformerEncoderBuilder.from_kwargs(
        attention_type=attention_type, **SIZES | options
    )
    return builder.get().double()


def sequences(length, batch=2):
    return torch.randn(batch, length, 16, dtype=torch.float64)


def check_encoder(group, attention_type, lengths, causal, /, **options):
    whole = encoder(attention_type, **options)
    split = sequence_parallel(copy.deepcopy(whole), group)
    assert list(split.state_dict()) == list(whole.state_dict())
    x, upstream = sequences(sum(lengths)), sequences(sum(lengths))
    real = torch.rand(x.shape[:2]) > 0.3

    def run(model, x, real, upstream):
        output = model(x, TriangularCausalMask(x.shape[1]) if causal else None, real)
        output.backward(upstream)
        return output

    torch.manual_seed(0)
    expected = run(whole, x, real, upstream)
    torch.manual_seed(dist.get_rank(group))  # Random features must follow the first rank.
    output = run(split, *(shard(tensor, lengths, group) for tensor in (x, real, upstream)))
    assert_close(output, shard(expected, lengths, group))
    for ours, theirs in zip(split.parameters(), whole.parameters(), strict=True):
        dist.all_reduce(ours.grad, group=group)
        assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("lengths", [(6, 3), (4, 1, 5), (3, 0, 4)], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"rotary": True, "n_kv_heads": 2}], ids=["plain", "rotary"]
)
@pytest.mark.parametrize(
    ("attention_type", "causal"),
    [("full", False), ("local", False), ("linear", False), *((name, True) for name in CAUSAL)],
)
@pytest.mark.sampled(3)
def test_encoder_matches_one_process(ranks, attention_type, causal, options, lengths):
    ranks.run(len(lengths), check_encoder, attention_type, lengths, causal, **options)


def check_later_options(group):
    whole, x = encoder("full", rotary=True), sequences(9)
    split = sequence_parallel(copy.deepcopy(whole), group)
    for layer in *whole.layers, *split.layers:
        layer.attention.rotary_base = 3.0
        layer.attention.rotary_scaling = {"rope_type": "linear", "factor": 4.0}
    assert_close(split(shard(x, (5, 4), group)), shard(whole(x), (5, 4), group))


def test_rotary_options_that_are_set_later_count(ranks):
    ranks.run(2, check_later_options)


def check_padded_end(group, attention_type):
    whole, x, lengths = encoder(attention_type, rotary=True), sequences(9), torch.tensor([9, 6])
    expected = whole(x, TriangularCausalMask(9), LengthMask(lengths))
    x = shard(x, (5, 4), group)
    own = LengthMask(lengths - 5 * dist.get_rank(group), x.shape[1])
    output = sequence_parallel(whole, group)(x, TriangularCausalMask(x.shape[1]), own)
    assert_close(output, shard(expected, (5, 4), group))


@pytest.mark.parametrize("attention_type", CAUSAL)
def test_lengths_that_pad_only_the_last_shard(ranks, attention_type):
    ranks.run(2, check_padded_end, attention_type)


def test_hybrid_stack(ranks):
    ranks.run(3, check_encoder, ["delta", "full"], (4, 2, 5), True, norm_first=True)


@pytest.mark.parametrize("lengths", [(4, 1, 5), (3, 0, 4)], ids=str)
def test_convolutions_reach_across_short_shards(ranks, lengths):
    kinds = ["gated-deltanet", "kda", "gla", "mamba2"]
    ranks.run(3, check_encoder, kinds, lengths, True, n_layers=4, n_kv_heads=2, n_value_heads=4)


@pytest.mark.parametrize("attention_type", ["linear", "causal-linear"])
def test_shards_share_their_random_features(ranks, attention_type):
    causal, favor = attention_type != "linear", Favor.factory(n_dims=8)
    ranks.run(2, check_encoder, attention_type, (4, 5), causal, feature_map=favor)


def check_decoder(group):
    whole = TransformerDecoderBuilder.from_kwargs(**SIZES).get().double()
    x, memory = sequences(7), sequences(9)
    expected = whole(x, memory, TriangularCausalMask(7))
    x, memory = shard(x, (3, 4), group), shard(memory, (7, 2), group)
    output = sequence_parallel(whole, group)(x, memory, TriangularCausalMask(x.shape[1]))
    assert_close(output, shard(expected, (3, 4), group))


def test_decoder_with_split_memory(ranks):
    ranks.run(2, check_decoder)


def check_faults(group):
    model = sequence_parallel(encoder("full", norm_first=True), group)
    x, last = sequences(4), dist.get_rank(group) == 1
    for arguments, message in [
        ((x[..., :5],), "Rank 1 failed"),
        ((x[:1],), "different calls"),
        ((x, TriangularCausalMask(4)), "causal=True"),
        ((x, torch.eye(4) > 0), "Rank 1 failed.*attn_mask has a pattern"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(*arguments) if last else model(x)
    layer = model.layers[0].attention
    with pytest.raises(ValueError, match=r"Rank 1 failed.*5 wide"):
        layer(x[..., :5] if last else x, x, x)


def test_a_fault_on_one_rank_is_an_error_on_all(ranks):
    ranks.run(2, check_faults)


def test_models_that_cannot_be_split_are_refused():
    with pytest.raises(ValueError, match="ReformerAttention cannot be split"):
        sequence_parallel(encoder(["full", "reformer"]))
    with pytest.raises(ValueError, match="no AttentionLayer"):
        sequence_parallel(torch.nn.Linear(2, 2))


def train(model, x, target):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        (model(x, TriangularCausalMask(x.shape[1])) - target).square().mean().backward()
        optimizer.step()


def check_training(group, wrapper, attention_type, **options):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    alone = encoder(attention_type, **options)
    model = copy.deepcopy(alone)
    x, target = sequences(6, batch=6), sequences(6, batch=6)
    train(alone, x, target)

    torch.manual_seed(100 + rank)
    axis = 1 if wrapper == "sequence" else 0
    x, target = x.chunk(size, axis)[rank], target.chunk(size, axis)[rank]
    if wrapper == "fsdp":
        from torch.distributed.fsdp import fully_shard  # It takes seconds to import.

        mesh = DeviceMesh.from_group(group or dist.group.WORLD, "cpu")
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
        train(model, x, target)
    else:
        model = sequence_parallel(model, group) if wrapper == "sequence" else model
        train(DistributedDataParallel(model, process_group=group), x, target)
    # This includes the random features, which are buffers.
    trained = {
        name: value.full_tensor() if hasattr(value, "full_tensor") else value
        for name, value in model.state_dict().items()
    }
    assert_close(trained, dict(alone.state_dict()))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "sequence"])
class TestTraining:
    def test_matches_one_process(self, ranks, wrapper, size):
        ranks.run(size, check_training, wrapper, CAUSAL, n_layers=len(CAUSAL))

    def test_random_features_stay_equal(self, ranks, wrapper, size):
        favor = Favor.factory(n_dims=8)
        ranks.run(size, check_training, wrapper, "causal-linear", feature_map=favor)


def check_temperature_and_bias(group):
    whole, lengths = encoder("full"), (4, 3)
    whole.layers[0].attention.inner_attention.softmax_temp = torch.nn.Parameter(
        torch.tensor(0.3, dtype=torch.float64)
    )
    split = sequence_parallel(copy.deepcopy(whole), group)
    x, upstream = sequences(7), sequences(7)
    own = shard(x, lengths, group)
    whole(x).backward(upstream)
    split(own).backward(shard(upstream, lengths, group))
    ours, theirs = (m.layers[0].attention.inner_attention.softmax_temp.grad for m in (split, whole))
    dist.all_reduce(ours, group=group)
    assert_close(ours, theirs)

    weighted = LengthMask([own.shape[1]] * 2)
    weighted.float_matrix.mul_(0.5)
    with pytest.raises(ValueError, match="length_mask holds a bias"):
        split(own, length_mask=weighted)


def test_a_temperature_is_learned_and_a_bias_refused(ranks):
    ranks.run(2, check_temperature_and_bias)


def check_any_rule(*arguments, **options):
    register()
    check_encoder(*arguments, **options)


@pytest.mark.parametrize("attention_type", [*OUTSIDERS, "full", "local"])
def test_any_rule_shards_with_the_layers_options(ranks, attention_type):
    options = {"rotary": True, "rotary_base": 30, "rotary_fraction": 0.5, "qk_norm": True}
    options |= {"softcap": 2, "sinks": True, "alibi": True, "causal": True}
    ranks.run(3, check_any_rule, attention_type, [6, 1, 5], False, **options)
