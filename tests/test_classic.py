import math

import pytest
import torch
from approximate_helpers import assert_same_with_gradients, ragged, softmax_over
from torch import nn

from fast_transformers.attention import (
    CausalLinearAttention,
    ClusteredAttention,
    FullAttention,
    LinearAttention,
)
from fast_transformers.classic import GlobalGate, MultiHeadAttention, ScaledDotProductAttention

PADDING = ~ragged(7)[:, None]
FUTURE = torch.ones(7, 7, dtype=torch.bool).triu(1)
MASKS = {
    "none": None,
    "padding": PADDING,
    "float with an empty row": torch.ones(7, 7).triu(),
    "int per sample": (torch.arange(147).view(3, 7, 7) % 5 == 0).long(),
    "causal and padding": FUTURE | PADDING,
}


def inputs(*widths):
    return [torch.randn(3, 7, width, requires_grad=True) for width in widths]


def textbook_weights(q, k, temperature, mask):
    scores = q.double() @ k.double().mT / temperature
    return softmax_over(scores, torch.tensor(True) if mask is None else mask == 0)


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("need_weights", [True, False])
def test_dot_product(backend, mask, need_weights):
    q, k, v = inputs(4, 4, 5)
    output, attn = ScaledDotProductAttention(2.5).eval()(q, k, v, mask, need_weights=need_weights)
    weights = textbook_weights(q, k, 2.5, mask)
    torch.testing.assert_close(attn, weights.float() if need_weights else None)
    assert_same_with_gradients(output, weights @ v.double(), [q, k, v])


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("route", ["weights", "fused", "inner attention"])
def test_multi_head(backend, mask, route):
    attention = FullAttention() if route == "inner attention" else None
    model = MultiHeadAttention(2, 6, 4, 5, attention=attention).eval()
    q, k, v = inputs(6, 6, 6)
    output, attn = model(q, k, v, mask, need_weights=route != "fused")

    pairs = zip(model.w_qs(q).chunk(2, -1), model.w_ks(k).chunk(2, -1), strict=True)
    weights = [textbook_weights(*pair, 2, mask).float() for pair in pairs]
    heads = [w @ values for w, values in zip(weights, model.w_vs(v).chunk(2, -1), strict=True)]
    expected = model.layer_norm(model.fc(torch.cat(heads, -1)) + q)
    torch.testing.assert_close(attn, torch.cat(weights) if route == "weights" else None)
    assert_same_with_gradients(output, expected, [q, k, v, *model.parameters()])


@pytest.mark.parametrize("need_weights", [True, False])
def test_nan_in_padded_keys_goes_nowhere(need_weights):
    model, (q, k, v) = ScaledDotProductAttention(2).eval(), inputs(4, 4, 5)
    dirty = [x.masked_fill(PADDING.mT, torch.nan) for x in (k, v)]
    actual, _ = model(q, *dirty, PADDING, need_weights=need_weights)
    assert_same_with_gradients(actual, model(q, k, v, PADDING)[0], [q, k, v])


@pytest.mark.parametrize("need_weights", [True, False])
def test_dropout_acts_on_the_weights(need_weights):
    q, identity = torch.zeros(8, 16, 2), torch.eye(16).expand(8, 16, 16)
    output, attn = ScaledDotProductAttention(1, 2, 0.5)(q, q, identity, need_weights=need_weights)
    assert output.unique().tolist() == pytest.approx([0, 2 / 16])
    assert attn is None or torch.equal(attn, output)


@pytest.mark.parametrize("need_weights", [True, False])
def test_the_temperature_can_be_learned(need_weights):
    temperature, (q, k, v) = nn.Parameter(torch.tensor(2.0)), inputs(4, 4, 5)
    actual, _ = ScaledDotProductAttention(temperature).eval()(q, k, v, need_weights=need_weights)
    expected = textbook_weights(q, k, temperature, None) @ v.double()
    assert_same_with_gradients(actual, expected, [temperature])


def test_initial_weights():
    model = MultiHeadAttention(8, 100, 256, 325)
    for linear, fan in (model.w_qs, 356), (model.w_ks, 356), (model.w_vs, 425), (model.fc, 2700):
        assert linear.weight.std().item() == pytest.approx(math.sqrt(2 / fan), rel=0.02)
    assert (model.attention.temperature, model.attention.dropout.p) == (16, 0.1)


def test_a_causal_inner_attention_recognises_a_dense_mask():
    model = MultiHeadAttention(2, 6, 4, 5, attention=CausalLinearAttention(4)).eval()
    (x,) = inputs(6)
    padded, _ = model(x, x, x, FUTURE | PADDING)
    prefix = x[2:, :3]
    torch.testing.assert_close(padded[2:, :3], model(prefix, prefix, prefix)[0])


def test_gate_mixes_attention_and_memory(backend):
    gate, (x, memory) = GlobalGate(6).eval(), inputs(6, 6)
    attended, _ = gate.self_attention(x, x, x)
    torch.testing.assert_close(gate(x), attended)
    z = gate.G2Gupdategate(torch.cat([attended, memory], -1)).sigmoid()
    assert_same_with_gradients(gate(x, memory), z * attended + (1 - z) * memory, [x, memory])


@pytest.mark.parametrize("attention", [None, LinearAttention(6), ClusteredAttention(1)])
def test_padding_stays_out_of_the_memory(attention):
    gate, (x, memory) = GlobalGate(6, attention=attention).eval(), inputs(6, 6)
    updated = gate(x.masked_fill(PADDING.mT, torch.nan), memory, mask=PADDING[:, 0])
    assert updated.isfinite().all()
    torch.testing.assert_close(updated[2:, :3], gate(x[2:, :3], memory[2:, :3]))


@pytest.mark.parametrize("shape", [(0, 3, 6), (2, 0, 6)])
@pytest.mark.parametrize("need_weights", [True, False])
def test_empty_input(shape, need_weights):
    x = torch.zeros(shape)
    assert MultiHeadAttention(2, 6, 4, 5)(x, x, x, need_weights=need_weights)[0].shape == shape


@pytest.mark.parametrize("need_weights", [True, False])
def test_autocast(need_weights):
    model, (x,) = MultiHeadAttention(2, 6, 4, 5).eval(), inputs(6)
    with torch.autocast("cpu", torch.bfloat16):
        actual, _ = model(x, x, x, FUTURE, need_weights=need_weights)
    torch.testing.assert_close(actual, model(x, x, x, FUTURE)[0], rtol=0, atol=0.05)


def test_bad_input_is_named():
    (x,) = inputs(6)
    with pytest.raises(ValueError, match=r"mask is \(3, 7\).*\(B, 1, S\)"):
        MultiHeadAttention(2, 6, 4, 5)(x, x, x, PADDING[:, 0])
    with pytest.raises(ValueError, match="v must have shape"):
        ScaledDotProductAttention(1)(x, x, x[:, :2])
    with pytest.raises(ValueError, match="global_matrix must have shape"):
        GlobalGate(6)(x, x[:1])
    with pytest.raises(ValueError, match="mask is"):
        GlobalGate(6)(x, mask=PADDING)
    with pytest.raises(ValueError, match="temperature"):
        ScaledDotProductAttention(0)
