"""A type that states one rule trains, steps and packs, with any of the layers' options."""

import copy
import pickle
from itertools import accumulate

import pytest
import torch
from attention.rules import OUTSIDERS, register
from model_helpers import CAUSAL_TYPES, WIDTH, decoder, encoder, steps
from torch.testing import assert_close

from fast_transformers.attention import AttentionLayer, FullAttention, InnerAttention
from fast_transformers.attention_registry import Float, Optional
from fast_transformers.builders import RecurrentEncoderBuilder
from fast_transformers.functional import softmax_attention
from fast_transformers.masking import FullMask, LengthMask, TriangularCausalMask
from fast_transformers.utils import reorder_state, to_recurrent

MODERN = {
    "causal": True,
    "rotary": True,
    "rotary_base": 50.0,
    "rotary_fraction": 2 / 3,
    "qk_norm": True,
    "bias": "qkv",
    "norm_eps": 1e-3,
    "n_kv_heads": 2,
    "softcap": 2.0,
    "sinks": True,
    "alibi": True,
}
TYPES = [*CAUSAL_TYPES, *OUTSIDERS]


@pytest.fixture(autouse=True)
def outsiders(registry):
    register()


def tokens(*shape):
    return torch.randn(*shape, WIDTH, dtype=torch.float64)


@pytest.mark.parametrize("kind", TYPES)
def test_steps_after_a_padded_prompt_equal_each_sequence_alone(kind):
    model = encoder(kind, **MODERN).double()
    twin, x, lengths = to_recurrent(model), tokens(3, 12), [7, 2, 5]
    _, state = twin.prefill(x[:, :7], length_mask=LengthMask(torch.tensor(lengths)))
    more, state = twin.prefill(x[:, 7:9], reorder_state(state, [0, 1, 2]))
    stepped = torch.cat([more, steps(twin, x[:, 9:], state=state)[0]], 1)
    for row, length in enumerate(lengths):
        alone = torch.cat([x[row, :length], x[row, 7:]])[None]
        assert_close(stepped[row], model(alone)[0, length:])


@pytest.mark.parametrize("kind", [*TYPES, "linear"])
def test_packed_equals_separate(kind):
    model = encoder(kind, **MODERN | {"causal": kind not in ("linear", "local")}).double()
    lengths = [5, 1, 0, 9]
    x, upstream = tokens(1, 15).requires_grad_(), tokens(1, 15)
    real = torch.arange(15)[None] != 8
    packed = model(x, None, real, cu_seqlens=torch.tensor([0, *accumulate(lengths)]))
    pieces = zip(x.split(lengths, 1), real.split(lengths, 1), strict=True)
    separate = torch.cat([model(piece, None, kept) for piece, kept in pieces if kept.numel()], 1)
    assert_close(packed[real], separate[real])
    inputs = [x, *model.parameters()]
    gradients = (torch.autograd.grad(y[real], inputs, upstream[real]) for y in (packed, separate))
    assert_close(*gradients)


def test_packed_sequences_of_a_decoder_share_the_memory():
    model, x, memory = decoder(causal=True, rotary=True).double(), tokens(1, 7), tokens(1, 4)
    separate = torch.cat([model(piece, memory) for piece in x.split([3, 4], 1)], 1)
    assert_close(model(x, memory, cu_seqlens=torch.tensor([0, 3, 7])), separate)


@pytest.mark.parametrize("kind", ["reformer", "aft-simple", "conditional-full:linear"])
def test_a_type_that_cannot_pack_says_so(kind):
    with pytest.raises(ValueError, match="cannot keep packed sequences apart"):
        encoder(kind)(tokens(1, 4).float(), cu_seqlens=torch.tensor([0, 2, 4]))


@pytest.mark.parametrize("kind", ["full", "linear", "delta"])
def test_skipping_padding_changes_no_real_token(kind):
    plain = encoder(kind, rotary=True).double()
    skipping = encoder(kind, rotary=True, skip_padding=True).double()
    skipping.load_state_dict(plain.state_dict())
    x, real = tokens(3, 6), LengthMask(torch.tensor([6, 0, 2])).bool_matrix
    seen = []
    skipping.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape))
    for mask in [None] if kind == "linear" else [None, TriangularCausalMask(6)]:
        assert_close(skipping(x, mask, real), plain(x, mask, real) * real[..., None])
    assert seen[0] == (1, 8, WIDTH)


@pytest.mark.parametrize("kind", ["full", "exact-topk", "aft-full", "conditional-full:full"])
def test_causal_holds_on_top_of_any_mask(kind):
    causal, plain = (encoder(kind, causal=flag, query_dimensions=4) for flag in (True, False))
    causal.load_state_dict(plain.state_dict())
    x, triangle = torch.randn(2, 6, WIDTH), torch.ones(6, 6, dtype=torch.bool).tril()
    pattern, bias = torch.rand(2, 6, 6) > 0.3, torch.randn(6, 6)
    for mask, both in [
        (None, triangle),
        (FullMask(6), triangle),
        (pattern, pattern & triangle),
        (bias, bias.where(triangle, -torch.inf)),
    ]:
        assert_close(causal(x, mask), plain(x, both))


@pytest.mark.parametrize("kind", ["linear", "clustered", "reformer", "conditional-full:linear"])
def test_a_type_that_cannot_be_causal_is_refused(kind):
    with pytest.raises(ValueError, match="causal is True"):
        encoder(kind, causal=True, clusters=2)


def test_options_shape_the_layers():
    def biased(bias):
        names = encoder(bias=bias, normalization="rms").layers[0].state_dict()
        return [name.split(".")[-2] for name in names if name.endswith("bias")]

    assert biased(False) == []
    assert biased("qkv") == ["query_projection", "key_projection", "value_projection"]
    model = encoder("local", n_layers=3, local_context=[4, 8], norm_eps=0.5, qk_norm=True)
    assert [layer.attention.inner_attention.local_context for layer in model.layers] == [4, 8, 4]
    assert {part.eps for part in model.modules() if hasattr(part, "eps")} == {0.5}


@pytest.mark.parametrize(
    "option",
    [{"bias": "no"}, {"rotary_fraction": 0.5}, {"rotary_base": 0}, {"local_context": [4, "x"]}],
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        encoder("local", rotary=True, **option)


def test_partial_rotation_follows_its_formula():
    seen = []
    layer = AttentionLayer(
        lambda q, *_: seen.append(q) or q, 6, 1, rotary=True, rotary_base=9, rotary_fraction=2 / 3
    )
    x = torch.randn(1, 5, 6)
    layer(x, x, x)
    q = layer.query_projection(x)[0]
    turns = torch.polar(torch.ones(()), torch.arange(5.0)[:, None] * torch.tensor([1, 1 / 3]))
    turned = torch.complex(q[:, :2], q[:, 2:4]) * turns
    assert_close(seen[0][0, :, 0], torch.cat([turned.real, turned.imag, q[:, 4:]], 1))


def test_score_options_reach_the_function():
    q, sinks = torch.randn(1, 5, 6, 4), torch.randn(6)
    slopes = 2 ** -torch.tensor([2.0, 4, 6, 8, 1, 3])
    expected = softmax_attention(q, q, q, softcap=3.0, sinks=sinks, alibi=slopes)
    for alibi in True, slopes:
        attention = FullAttention(softcap=3, sinks=sinks, alibi=alibi).eval()
        assert_close(attention(q, q, q), expected)
        assert list(attention.state_dict()) == ["sinks"]
    with pytest.raises(ValueError, match="n_heads"):
        FullAttention(sinks=True)


def test_a_derived_step_is_built_by_name_copied_and_pickled():
    model, x = encoder("everything", RecurrentEncoderBuilder), torch.randn(2, 3, WIDTH)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_close(steps(other, x), steps(model, x))


def test_a_shared_option_keeps_each_types_default(registry):
    class Steady(InnerAttention, name="steady"):
        def __init__(self, attention_dropout: float = 0.0):
            super().__init__()
            self.rate = attention_dropout

    assert encoder("steady").layers[0].attention.inner_attention.rate == 0
    assert encoder("steady", attention_dropout=0.3).layers[0].attention.inner_attention.rate == 0.3


def test_newer_names_give_way_to_a_programs_own(registry):
    class Mine(torch.nn.Module):
        def __init__(self, **options):
            super().__init__()
            self.options = options

    options = [("softcap", Optional(Float, 30.0)), ("bias", Optional(Float, 1.0))]
    registry.register("everything", Mine, options)
    mine, full = (layer.attention for layer in encoder(["everything", "full"], bias=0).layers)
    assert mine.inner_attention.options == {"softcap": 30.0, "bias": 0.0}
    assert mine.out_projection.bias is not None
    assert full.inner_attention.softcap is None


def test_a_hybrid_rotates_and_norms_only_where_the_papers_do():
    model = encoder(["gated-deltanet", "full"], rotary=True, qk_norm=True)
    found = [(layer.attention.rotary, layer.attention.qk_norm) for layer in model.layers]
    assert found == [(False, False), (True, True)]


def test_a_type_may_share_the_layers_bias():
    class Biased(InnerAttention, name="biased"):
        def __init__(self, bias: bool = True):
            super().__init__()
            self.has_bias = bias

    assert encoder("biased", bias=False).layers[0].attention.inner_attention.has_bias is False
