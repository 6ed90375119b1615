import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fast_transformers.attention import AttentionLayer, FullAttention
from fast_transformers.masking import BaseMask


def layer(attention=None, **options):
    return AttentionLayer(attention or FullAttention(), 16, 4, **options).eval()


def test_it_equals_torch_multihead_attention():
    ours, theirs = layer(), nn.MultiheadAttention(16, 4, batch_first=True)
    linears = ours.query_projection, ours.key_projection, ours.value_projection
    theirs.in_proj_weight.data = torch.cat([linear.weight for linear in linears])
    theirs.in_proj_bias.data = torch.cat([linear.bias for linear in linears])
    theirs.out_proj = ours.out_projection
    q, k, v = torch.randn(2, 3, 16), torch.randn(2, 5, 16), torch.randn(2, 5, 16)
    assert_close(ours(q, k, v), theirs(q, k, v)[0])


def test_any_callable_gets_mask_objects_and_may_return_any_strides():
    seen = []

    def reverse_heads(queries, keys, values, *masks):
        seen.extend(masks)
        return values.transpose(1, 2).flip(1).contiguous().transpose(1, 2)

    model, x = layer(reverse_heads), torch.randn(2, 3, 16)
    heads = model.value_projection(x).view(2, 3, 4, 4).flip(2)
    y = model(x, x, x, key_lengths=torch.ones(2, 3, dtype=torch.bool))
    assert_close(y, model.out_projection(heads.flatten(2)))
    assert all(isinstance(mask, BaseMask) and mask.all_ones for mask in seen)
    assert [mask.shape for mask in seen] == [(3, 3), (2, 3), (2, 3)]


@pytest.mark.parametrize("knows_groups", [True, False])
def test_grouped_heads_equal_repeated_weights(knows_groups):
    full = FullAttention().eval()

    def insists_on_equal_heads(q, k, v, *masks):
        assert q.shape == k.shape == v.shape
        return full(q, k, v, *masks)

    grouped, plain = layer(full if knows_groups else insists_on_equal_heads, n_kv_heads=2), layer()
    weights = grouped.state_dict()
    for name, tensor in weights.items():
        if name.startswith(("key", "value")):
            weights[name] = tensor.unflatten(0, (2, 4)).repeat_interleave(2, 0).flatten(0, 1)
    plain.load_state_dict(weights)
    x = torch.randn(2, 5, 16)
    assert_close(grouped(x, x, x), plain(x, x, x))


@pytest.mark.parametrize("length", [5, 3])
def test_rotary_multiplies_channel_pairs_by_a_phase(length):
    seen = []
    model = layer(lambda q, k, *rest: seen.extend((q, k)) or q, rotary=True)
    x, memory = torch.randn(2, length, 16), torch.randn(2, 5, 16)
    model(x, memory, memory)
    for got, plain in zip(
        seen, (model.query_projection(x), model.key_projection(memory)), strict=True
    ):
        angles = torch.arange(plain.shape[1])[:, None, None] * torch.tensor([1, 0.01])
        turned = torch.complex(*plain.unflatten(2, (4, 4)).chunk(2, -1)) * (1j * angles).exp()
        assert_close(got, torch.cat([turned.real, turned.imag], -1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_kv_heads": 3}, "n_kv_heads is 3"),
        ({"n_kv_heads": 0}, "n_kv_heads is 0"),
        ({"rotary": True, "d_keys": 5}, "rotary"),
        ({"d_values": -1}, "d_values is -1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        layer(**options)


def test_bad_inputs():
    x = torch.randn(2, 3, 16)
    with pytest.raises(ValueError, match=r"queries is \(3, 16\)"):
        layer()(x[0], x, x)
    with pytest.raises(ValueError, match=r"keys is 16 wide.*d_model_keys"):
        layer(d_model_keys=8)(x, x, x)
