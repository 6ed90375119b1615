"""The replayed steps of block-sparse, and of a window with global tokens."""

import pickle

import pytest
import torch
from backends.native.harness import KERNELS
from models.helpers import encoder
from torch.testing import assert_close

from fast_transformers.attention import BlockSparseAttention
from fast_transformers.backends import native
from fast_transformers.functional import softmax_attention
from fast_transformers.functional.block_steps import Summarized, is_summaries, summarized
from fast_transformers.functional.int8 import cache_rows
from fast_transformers.recurrent.attention.stepping import stepping_class
from fast_transformers.recurrent.states import LayerState
from fast_transformers.utils import reorder_state, to_recurrent

pytestmark = pytest.mark.skipif(bool(native.unavailable()), reason="It needs the native kernels.")
TYPES = {
    "block-sparse": {"block_size": 3, "n_blocks": 5, "alibi": True},
    "local": {"global_tokens": 3, "sinks": True, "softcap": 3.0},
}


def model_of(name):
    return encoder(name, rotary=True, causal=True, n_kv_heads=1, **TYPES[name]).eval()


def steps(twin, x, state):
    outputs = []
    for token in x.unbind(1):
        y, state = twin(token, state)
        outputs.append(y)
    return torch.stack(outputs, 1), state


@pytest.mark.parametrize("kernels", [x for x in KERNELS if x != "portable"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize(
    ("size", "top", "heads", "width"),
    [(1, 2, 2, 5), (5, 6, 6, 7), (12, 5, 36, 8), (20, 4, 4, 16), (70, 4, 6, 24)],
)
@torch.no_grad()
def test_a_step_takes_the_blocks_of_the_parallel_pass(size, top, heads, width, dtype, kernels):
    length = 9 * size + 2
    q, (k, v) = torch.randn(3, 1, heads, width), torch.randn(2, 3, 2, length, width)
    real = torch.rand(3, length) > torch.tensor([[0.0], [0.3], [0.9]])
    real[:, -1] = True
    k, v = (x.where(real[:, None, :, None], torch.nan) for x in (k, v))
    q, k, v = (
        (q, *map(cache_rows, (k, v))) if dtype is torch.int8 else (x.to(dtype) for x in (q, k, v))
    )
    blocks = Summarized(size, top, summarized(k, real, size, None))
    options = {"key_mask": real, "offset": length - 1, "scale": -0.4, "return_lse": True}
    found, expected = (
        softmax_attention(q, k.transpose(1, 2), v.transpose(1, 2), blocks=x, **options)
        for x in (blocks, (size, top))
    )
    # Weights in bytes are rounded tile by tile, and the two cut their tiles differently.
    assert_close(found, expected, **{} if dtype is torch.float32 else {"atol": 0.02, "rtol": 0.02})


@pytest.mark.parametrize("prompt", [2, 21])
@pytest.mark.parametrize("name", TYPES)
@torch.no_grad()
def test_padded_steps_are_replayed(name, prompt, monkeypatch):
    model, x, runs = model_of(name), torch.randn(3, 60, 16), []
    twin, real = to_recurrent(model), torch.ones(3, 60, dtype=torch.bool)
    real[1, : prompt - 1] = real[2, 3 : prompt - 5 if prompt > 5 else 0] = False
    _, state = twin.prefill(x[:, :prompt], length_mask=real[:, :prompt])
    early, state = steps(twin, x[:, prompt:25], state)
    monkeypatch.setattr(native.Program, "replay", counted(native.Program.replay, runs))
    late, _ = steps(twin, x[:, 25:], state)
    assert len(runs) == 35
    expected = model(x, length_mask=real)[:, prompt:]
    assert_close(torch.cat([early, late], 1), expected, atol=2e-5, rtol=1e-4)


def counted(function, runs):
    return lambda *args: runs.append(1) or function(*args)


@pytest.mark.parametrize("name", TYPES)
def test_a_state_branches_reorders_pickles_and_takes_gradients(name):
    model, x = model_of(name), torch.randn(2, 50, 16)
    twin, expected = to_recurrent(model), model(x)[:, 26:].detach()
    with torch.no_grad():
        _, state = steps(twin, x[:, 20:26], twin.prefill(x[:, :20])[1])
        copy = pickle.loads(pickle.dumps(state))
        steps(twin, torch.randn(2, 9, 16), state)
        assert_close(state, copy, atol=0, rtol=0)
        released = [[t for t in entry if not is_summaries(t)] for entry in copy]
        for start in state, copy, released:
            assert_close(steps(twin, x[:, 26:], start)[0], expected, atol=2e-5, rtol=1e-4)
        found, _ = steps(twin, x[[1, 1, 0], 26:], reorder_state(state, [1, 1, 0]))
        assert_close(found, expected[[1, 1, 0]], atol=2e-5, rtol=1e-4)
    assert_close(steps(twin, x[:, 26:], state)[0], expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("length", [4, 25])
@torch.no_grad()
def test_a_state_with_summaries_is_truncated(length):
    model, x = model_of("block-sparse"), torch.randn(1, 40, 16)
    twin = to_recurrent(model)
    _, first = twin.prefill(x[:, :6])
    _, last = steps(twin, torch.cat([x[:, 6:length], torch.randn(1, 20, 16)], 1), first)
    assert any(map(is_summaries, last[0])) and not any(map(is_summaries, first[0]))
    layers = (LayerState.after_prefill(a).after_steps(b) for a, b in zip(first, last, strict=True))
    found, _ = steps(twin, x[:, length:], [layer.truncate(length).tensors for layer in layers])
    assert_close(found, model(x)[:, length:], atol=2e-5, rtol=1e-4)


@torch.no_grad()
def test_a_step_reads_no_key_outside_its_blocks():
    attention = stepping_class(BlockSparseAttention)(8, 4).eval()
    q, k, v = torch.zeros(1, 201, 1, 16), *torch.randn(2, 1, 201, 1, 16)
    q[..., 0], k[0, 84, 0, 0] = 1, 9
    _, state = attention.prefill(q[:, :200], k[:, :200], v[:, :200])
    expected, _ = attention(q[:, 200], k[:, 200], v[:, 200], state)
    for cache in state[:2]:
        cache[:, :, 8:80] = cache[:, :, 88:192] = torch.nan
    assert torch.equal(attention(q[:, 200], k[:, 200], v[:, 200], state)[0], expected)


@torch.no_grad()
def test_the_step_that_first_sums_up_blocks_serves_no_other_length():
    model, x = model_of("block-sparse"), torch.randn(1, 90, 16)
    twin, expected = to_recurrent(model), model(x)
    for length in 15, 80, 4, 40:
        state = [[t for t in y if not is_summaries(t)] for y in twin.prefill(x[:, :length])[1]]
        y, state = twin(x[:, length], state)
        assert_close(y, expected[:, length], atol=2e-5, rtol=1e-4)
        entries = sum(t.shape[2] for t in state[0] if is_summaries(t))
        assert entries == ((length + 1) // 3 if length >= 15 else 0)
