"""Block-sparse attention, and a window with global tokens, against loops over the queries."""

import math

import pytest
import torch
from backends.native.harness import guarded
from models.helpers import encoder
from torch.testing import assert_close

from fast_transformers import use_backend
from fast_transformers.attention import AttentionLayer, BlockSparseAttention, LocalAttention
from fast_transformers.functional import softmax_attention
from fast_transformers.functional.rotary import rotate
from fast_transformers.masking import TriangularCausalMask
from fast_transformers.utils import reorder_state, to_recurrent


def qkv(batch, length, width=16):
    return [torch.randn(batch, length, heads, width, requires_grad=True) for heads in (4, 2, 2)]


def centres(keys, count):
    """Of one block and head."""
    keys, seeds = keys.double(), []
    for _ in range(count):
        points = torch.stack([keys.mean(0), *seeds])
        seeds.append(max(keys, key=lambda key: (points - key).norm(dim=1).min()))
    owners = torch.stack([(keys - seed).norm(dim=1) for seed in seeds]).argmin(0)
    return torch.stack([keys[owners == owner].mean(0) for owner in owners.unique()])


def chosen(q, k, size, count, causal):
    """Bool (H, L, L) for one sequence without padding."""
    length, heads, _ = q.shape
    pieces, each, recent = k.split(size), min(math.ceil(size / 8), 8), max(count // 8, 1)
    allowed = torch.zeros(heads, length, len(pieces), dtype=torch.bool)
    for h in range(heads):
        products = [q[:, h].double() @ centres(x[:, h // 2], each).T for x in pieces]
        scores = torch.stack([x.amax(1) for x in products], 1).tolist()
        for i in range(length):
            own = i // size
            blocks = range(own + 1 if causal else len(pieces))
            ranked = sorted((b != 0 and abs(b - own) > recent, -scores[i][b], b) for b in blocks)
            allowed[h, i, [b for *_, b in ranked[:count]]] = True
    allowed = allowed.repeat_interleave(size, 2)[..., :length]
    return allowed.tril() if causal else allowed


def plainly(q, k, v, size, count, causal):
    mask = chosen(q.detach(), k.detach(), size, count, causal)
    k, v = (x.repeat_interleave(2, 1).double() for x in (k, v))
    scores = torch.einsum("lhe,she->hls", q.double(), k) / q.shape[2] ** 0.5
    return torch.einsum("hls,shd->lhd", scores.where(mask, -torch.inf).softmax(2), v).float()


def with_gradients(y, inputs):
    return y, *torch.autograd.grad(y, inputs, torch.arange(y.numel()).view(y.shape).cos())


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("length", "size", "count", "width"), [(90, 5, 6, 7), (162, 20, 5, 7), (500, 70, 5, 16)]
)
def test_block_sparse(length, size, count, width, causal, kernels):
    inputs = qkv(1, length, width)
    expected = with_gradients(plainly(*(x[0] for x in inputs), size, count, causal)[None], inputs)
    with guarded() as ran:
        y = softmax_attention(*inputs, causal=causal, blocks=(size, count))
        assert_close(with_gradients(y, inputs), expected, atol=2e-5, rtol=1e-4)
    assert ran == ([] if kernels == "portable" else ["top_blocks", "softmax", "softmax_backward"])


@pytest.mark.parametrize("spoilt", [False, True])
def test_one_key_among_many_is_found(spoilt, kernels):
    """The mean of its block points away from the query."""
    q, k, v = torch.zeros(1, 1, 1, 16), *torch.randn(2, 1, 2048, 1, 16)
    q[..., 0] = 12
    k[:, 640:704, :, 0] -= 1
    k[0, 660, 0, 0] = torch.nan if spoilt else 12
    y = softmax_attention(q, k, v, causal=True, offset=2047, blocks=(64, 4))
    assert y.isnan().all() if spoilt else torch.allclose(y, v[:, 660], atol=1e-5)


def test_a_text_of_several_parts_equals_the_portable_form():
    inputs, found = [x[:, :, :1] for x in qkv(1, 4500, 8)], []
    for name in "native", "portable":
        with use_backend(name):
            y = softmax_attention(*inputs, causal=True, blocks=(64, 5), sinks=torch.ones(1))
            found.append(with_gradients(y, inputs))
    assert_close(*found, atol=1e-4, rtol=1e-4)


def test_padding_and_packing_leave_each_text_its_own_blocks(backend):
    inputs, real, bounds = qkv(1, 150), torch.rand(1, 150) > 0.2, [0, 61, 61, 70, 150]
    spoilt = [x.where(real[..., None, None], torch.nan) for x in inputs]
    options = {"causal": True, "key_mask": real, "cu_seqlens": torch.tensor(bounds)}
    y = softmax_attention(*spoilt, blocks=(4, 5), **options)[real]
    texts = ([x[0, a:b][real[0, a:b]] for x in inputs] for a, b in ((0, 61), (61, 70), (70, 150)))
    expected = torch.cat([plainly(*text, 4, 5, True) for text in texts])
    assert_close(with_gradients(y, inputs), with_gradients(expected, inputs))


@torch.no_grad()
def test_no_later_token_sways_a_choice_and_a_short_text_is_full(backend):
    inputs, attention = qkv(2, 100), BlockSparseAttention(8, 4).eval()
    whole = attention(*inputs, TriangularCausalMask(100))
    for cut in 35, 64, 99:
        other = [torch.cat([x[:, :cut], 9 * torch.randn_like(x[:, cut:])], 1) for x in inputs]
        assert_close(attention(*other, TriangularCausalMask(100))[:, :cut], whole[:, :cut])
    short = [x[:, :32] for x in inputs]
    assert torch.equal(attention(*short), softmax_attention(*short))
    with pytest.raises(ValueError, match="differs between queries"):
        attention(*inputs, torch.rand(100, 100) > 0.5)


@pytest.mark.parametrize("rotary", [False, True])
def test_global_tokens_stand_just_before_the_window(rotary, backend):
    layer = AttentionLayer(LocalAttention(6, global_tokens=2), 16, 2, rotary=rotary, causal=True)
    x = torch.randn(1, 14, 16, requires_grad=True)
    q, (k, v), rows = layer.eval()._project_queries(x), layer._project_memory(x, x), []
    for i in range(14):
        seen = [j for j in range(i + 1) if j < 2 or j >= i - 3]
        query, keys = q[:, seen], k[:, seen]
        if rotary:
            query, keys = rotate(torch.arange(len(seen))[None], query, keys)
        rows.append(softmax_attention(query[:, -1:], keys, v[:, seen]))
    expected = layer.out_projection(torch.cat(rows, 1).flatten(2))
    assert_close(with_gradients(layer(x, x, x), [x]), with_gradients(expected, [x]))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
TYPES = {
    "block-sparse": {"block_size": 3, "n_blocks": 4},
    "local": {"global_tokens": 3, "sinks": True, "rotary_scaling": YARN},
}


@pytest.mark.parametrize("prompt", [1, 5, 20])
@pytest.mark.parametrize("name", TYPES)
@torch.no_grad()
def test_steps_padding_and_packing_agree(name, prompt):
    model = encoder(name, rotary=True, causal=True, n_kv_heads=1, **TYPES[name]).eval()
    x, twin = torch.randn(2, 40, 16), to_recurrent(model)
    real = torch.arange(40) >= torch.tensor([[0], [prompt - 1]])
    expected = torch.cat([model(row[kept][None])[0] for row, kept in zip(x, real, strict=True)])
    assert_close(model(x, length_mask=real)[real], expected)
    assert_close(model(x[real][None], cu_seqlens=torch.tensor([0, 40, len(expected)]))[0], expected)
    first, state = twin.prefill(x[:, :prompt], length_mask=real[:, :prompt])
    second, state = twin.prefill(x[:, prompt : prompt + 2], reorder_state(state, [0, 1]))
    outputs = [first, second]
    for token in x[:, prompt + 2 :].unbind(1):  # A replay must notice where the text gets long.
        y, state = twin(token, state)
        outputs.append(y[:, None])
    assert_close(torch.cat(outputs, 1)[real], expected, atol=2e-5, rtol=1e-4)
    assert name != "local" or max(max(t.shape) for t in state[0]) <= 8
