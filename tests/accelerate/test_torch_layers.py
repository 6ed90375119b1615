"""nn.MultiheadAttention and the nn.Transformer layers compute what they did."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fast_transformers import accelerate

pytestmark = [
    pytest.mark.usefixtures("any_size"),
    pytest.mark.filterwarnings("ignore:.*(nested|mismatched)"),
]
assert_close = partial(torch.testing.assert_close, atol=5e-5, rtol=1e-4)


def randomised(model):
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += torch.randn_like(weight) / 4
    return model


def results(model, *args, **kwargs):
    y = model(*args, **kwargs)
    y = y[0] if isinstance(y, tuple) else y
    if not y.requires_grad:
        return y
    return y, torch.autograd.grad(y.sin().sum(), list(model.parameters()))


def assert_unchanged(model, *args, **kwargs):
    expected = results(model, *args, **kwargs)
    with accelerate(model) as handle:
        assert_close(results(model, *args, **kwargs), expected)
    return handle


def draw_mask(rng, *shape):
    blocked = torch.rand(shape) < 0.3
    blocked[..., 0] = False
    blocking = torch.zeros(shape).masked_fill(blocked, -torch.inf)
    return rng.choice([None, blocked, blocking, blocking + torch.randn(shape)])


def test_random_multihead_attention(ran):
    rng = random.Random(0)
    for count in range(1, 81):
        options = {name: rng.random() < 0.5 for name in ("batch_first", "bias")}
        options |= {name: rng.random() < 0.1 for name in ("add_bias_kv", "add_zero_attn")}
        widths, keys = rng.choice([((8, 8), 5), ((8, 8), 7), ((3, 4), 7)])
        model = randomised(nn.MultiheadAttention(8, 2, kdim=widths[0], vdim=widths[1], **options))
        batch = rng.choice([(3,), (3,), (1,), ()])
        inputs = [torch.randn(*batch, *end) for end in ((5, 8), *((keys, n) for n in widths))]
        inputs = [x if options["batch_first"] else x.movedim(-2, 0) for x in inputs]
        heads = rng.choice([(), (2 * sum(batch or [1]),)])
        call = {"attn_mask": draw_mask(rng, *heads, 5, keys), "need_weights": False}
        if rng.random() < 0.2:
            call |= {"attn_mask": torch.ones(5, keys).bool().triu(1), "is_causal": True}
        inputs = inputs[:1] * 3 if keys == 5 else inputs
        assert_unchanged(model, *inputs, key_padding_mask=draw_mask(rng, *batch, keys), **call)
        assert ran["softmax"] == count


def test_weights_and_errors_are_torchs(ran):
    model, x = nn.MultiheadAttention(8, 2), torch.randn(5, 2, 8)
    expected = model(x, x, x)
    with accelerate(model) as handle:
        assert_close(model(x, x, x), expected)
        with pytest.raises(RuntimeError, match="2D attn_mask"):
            model(x, x, x, attn_mask=torch.ones(1, 5), need_weights=False)
        with pytest.raises(RuntimeError, match="Need attn_mask"):
            model(x, x, x, is_causal=True, need_weights=False)
    assert "need_weights=False" in str(handle) and not ran


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"norm_first": True, "activation": "gelu"}, {"bias": False, "activation": abs}]
)
def test_a_whole_transformer(ran, options, batch_first, training):
    model = nn.Transformer(8, 2, 2, 1, 16, 0.0, batch_first=batch_first, **options).train(training)
    source, target = (torch.randn(3, n, 8).transpose(0, 0 if batch_first else 1) for n in (7, 5))
    padding = torch.arange(7) >= torch.tensor([[6], [4], [1]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    with torch.set_grad_enabled(training):
        causal = model.generate_square_subsequent_mask(5)
        assert_unchanged(randomised(model), source, target, tgt_mask=causal, **masks)
    assert ran["softmax"] == 4


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


@pytest.mark.parametrize("hooked", [False, True])
@torch.no_grad()
def test_an_encoder_still_strips_its_padding(ran, hooked):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    if hooked:
        encoder.layers[0].self_attn.register_forward_hook(lambda _, x, y: (2 * y[0], None))
    padding = torch.arange(7) >= torch.tensor([[6], [2], [7]])
    x = torch.randn(3, 7, 8).masked_fill(padding[..., None], torch.nan)
    assert_unchanged(Wrapper(randomised(encoder)).eval(), x, src_key_padding_mask=padding)
    assert ran["softmax"] == 2 - hooked


class Doubled(nn.TransformerEncoderLayer):
    def _sa_block(self, *args, **kwargs):
        return 2 * super()._sa_block(*args, **kwargs)


class OwnAttention(nn.MultiheadAttention):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


@pytest.mark.parametrize("nested", [False, True])
@torch.no_grad()
def test_a_subclass_of_multihead_attention(ran, nested):
    model, x = OwnAttention(8, 2, batch_first=True).eval(), torch.randn(2, 5, 8)
    x = torch.nested.as_nested_tensor(list(x)) if nested else x
    expected = model(x, x, x, need_weights=False)[0].unbind()
    with accelerate(model):
        assert_close(model(x, x, x, need_weights=False)[0].unbind(), expected)
    assert ran["softmax"] == (not nested)


def test_subclasses_patches_and_hooks_keep_their_say(ran):
    patched, hooked = (nn.TransformerEncoderLayer(8, 2, 16, 0.0) for _ in range(2))
    patched._ff_block = lambda x: patched.linear2(patched.linear1(x).cos())
    for part in hooked.linear1, hooked.norm2, hooked.dropout1:
        part.register_forward_hook(lambda _, x, y: y + 1)
    assert_unchanged(nn.Sequential(Doubled(8, 2, 16, 0.0), patched, hooked), torch.randn(5, 2, 8))
    assert ran["softmax"] == 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_is_drawn_and_a_checkpoint_repeats_it(reentrant):
    layer = nn.TransformerEncoderLayer(128, 2, 128, 0.3, batch_first=True)
    x, found = torch.randn(2, 128, 128, requires_grad=True), []
    with accelerate(layer):
        for run in layer, partial(checkpoint, layer, use_reentrant=reentrant):
            torch.manual_seed(0)
            x.grad, y = None, run(x)
            y.sin().sum().backward()
            found.append((y, x.grad))
        change = (layer.eval()(x) - y).norm()
    assert_close(*found)
    assert change.item() == pytest.approx((layer(x) - layer.train()(x)).norm().item(), rel=0.05)
