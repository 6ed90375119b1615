import pickle
from functools import partial

import pytest
import torch
from model_helpers import CAUSAL_TYPES, WIDTH, decoder, encoder, leaves, sequence, steps
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from fast_transformers.builders import RecurrentDecoderBuilder, RecurrentEncoderBuilder
from fast_transformers.feature_maps import Favor
from fast_transformers.masking import FullMask, LengthMask
from fast_transformers.recurrent._utils import check_state
from fast_transformers.recurrent.attention import (
    RecurrentFullAttention,
    RecurrentLinearAttention,
    RecurrentLocalAttention,
)
from fast_transformers.recurrent.states import LayerState
from fast_transformers.utils import reorder_state

AVERAGING = [
    RecurrentFullAttention,
    lambda: RecurrentLocalAttention(9),
    lambda: RecurrentLinearAttention(1),
]


def recurrent(name, **options):
    return encoder(name, RecurrentEncoderBuilder, **options)


def shapes(state):
    return [tuple(tensor.shape) for tensor in leaves(state)]


def prefill(attention, values, state=None, **keywords):
    v = sequence(*values)
    y, state = attention.prefill(v * 0, v * 0, v, state, **keywords)
    return y.flatten().tolist(), state


def step(attention, value, state):
    v = torch.full((1, 1, 1), float(value))
    y, state = attention(v * 0, v * 0, v, state)
    return y.item(), state


@pytest.mark.parametrize("make", AVERAGING)
def test_running_means(make):
    attention = make().eval()
    _, state = prefill(attention, [1, 2])
    assert prefill(attention, [3, 4], state)[0] == pytest.approx([2, 2.5], abs=1e-5)
    means, state = prefill(attention, [9, 2], length_mask=torch.tensor([[False, True]]))
    assert [*means, step(attention, 4, state)[0]] == pytest.approx([0, 2, 3], abs=1e-5)


@pytest.mark.parametrize("make", AVERAGING)
def test_only_the_queries_need_a_gradient(make):
    attention, (k, v) = make().eval(), torch.randn(2, 1, 5, 1, 1)
    q = torch.randn(1, 5, 1, 1, requires_grad=True)
    total, state = 0, None
    for t in range(5):
        y, state = attention(q[:, t], k[:, t], v[:, t], state)
        total = total + y.sum()
    expected = torch.autograd.grad(attention.prefill(q, k, v)[0].sum(), q)
    assert_close(torch.autograd.grad(total, q), expected)


@pytest.mark.parametrize("name", CAUSAL_TYPES)
@torch.no_grad()
def test_a_state_can_be_continued_twice(name):
    model, x = recurrent(name, rotary=True), torch.randn(3, 2, 4, WIDTH)
    _, state = steps(model, x[0])
    before = [tensor.clone() for tensor in leaves(state)]
    _, first = steps(model, x[1, :, :2], state=state)
    steps(model, x[2], state=tuple(state))
    assert first is not state
    assert_close(leaves(state), before, rtol=0, atol=0)
    expected = model.prefill(torch.cat([x[0], x[1]], 1))[0][:, 6:]
    assert_close(steps(model, x[1, :, 2:], state=first)[0], expected)


def test_layouts():
    x, memory = torch.randn(2, 3, WIDTH), torch.randn(2, 5, WIDTH)
    _, state = steps(decoder("full", "full", RecurrentDecoderBuilder), x, memory)
    assert shapes(state[0]) == [(2, 4, 3, 6), (2, 4, 3, 4), (2, 5, 4, 6), (2, 5, 4, 4)]
    _, state = steps(decoder("linear", "linear", RecurrentDecoderBuilder), x, memory)
    assert shapes(state[0]) == [(2, 4, 6, 4), (2, 4, 6), (2, 4, 4, 6), (2, 4, 6)]


def test_extra_tensors_appear_only_when_needed():
    model, x = recurrent("full", rotary=True, n_kv_heads=2), torch.randn(2, 3, WIDTH)
    cache = [(2, 2, 3, 6), (2, 2, 3, 4)]
    assert shapes(model.prefill(x, length_mask=LengthMask([3, 3]))[1][0]) == [*cache, (2,)]
    assert shapes(model.prefill(x, length_mask=LengthMask([3, 1]))[1][0]) == [*cache, (2, 3), (2,)]


@pytest.mark.parametrize("context", [1, 2, 5])
@torch.no_grad()
def test_a_local_cache_is_no_larger_than_the_window(context):
    model, x = recurrent("local", local_context=context), torch.randn(1, 12, WIDTH)
    for _, state in (model.prefill(x), steps(model, x)):
        keys = state[0][0]
        assert keys.shape[2] <= context
        assert keys.untyped_storage().nbytes() <= (context + 1) * keys[:, :, 0].nbytes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_cache_is_copied_a_logarithmic_number_of_times(mode):
    attention, x = RecurrentFullAttention().eval(), torch.randn(200, 2, 1, 3)
    states = [None]
    with mode():
        for token in x:
            states.append(attention(token, token, token, states[-1])[1])
    assert len({state[0].data_ptr() for state in states[1:]}) < 12
    for length, state in enumerate(states[1:], 1):
        assert torch.equal(state[0], x[:length].permute(1, 2, 0, 3))
    later = attention(x[0], x[0], x[0], states[-1])[1]
    assert torch.equal(later[1][:, :, -1], x[0])


@pytest.mark.parametrize("name", CAUSAL_TYPES)
@torch.no_grad()
def test_states_pickle_and_reorder(name):
    model = decoder(name, "linear", RecurrentDecoderBuilder, rotary=True)
    x, memory, lengths = torch.randn(3, 7, WIDTH), torch.randn(3, 4, WIDTH), torch.tensor([3, 1, 2])
    _, state = model.prefill(x[:, :3], memory, length_mask=LengthMask(lengths))
    _, state = steps(model, x[:, 3:6], memory, state=state)
    restored = pickle.loads(pickle.dumps(state))
    expected, _ = model(x[:, 6], memory, state=state)
    assert_close(model(x[:, 6], memory, state=restored)[0], expected)
    beams = [2, 2, 0, 1]
    for indices in (beams, torch.tensor(beams)):
        y, _ = model(x[beams, 6], memory[beams], state=reorder_state(state, indices))
        assert_close(y, expected[beams])


def test_reorder_state_refuses_what_is_no_index():
    with pytest.raises(ValueError, match="indices"):
        reorder_state([torch.zeros(2)], torch.tensor([True, False]))
    with pytest.raises(IndexError):
        reorder_state([torch.zeros(2)], [2])


@pytest.mark.parametrize("name", CAUSAL_TYPES)
def test_misuse_is_explained(name):
    model, x = recurrent(name), torch.randn(2, 3, WIDTH)
    _, state = model(x[:, 0])
    with pytest.raises(ValueError, match="batch of 2, but the input has 1"):
        model(x[:1, 0], state)
    with pytest.raises(ValueError, match="there are 2 layers"):
        model(x[:, 0], state[:1])
    with pytest.raises(ValueError, match="call prefill"):
        model(x)
    with pytest.raises(ValueError, match="prefill takes a sequence"):
        model.prefill(x[:, 0])


def test_memory_is_an_old_name_for_state():
    model, x = recurrent("linear"), torch.randn(2, 1, WIDTH)
    first, second = model(x[0])[1], model(x[1])[1]
    with pytest.warns(DeprecationWarning, match="state=") as caught:
        assert_close(model(x[0], memory=first), model(x[0], first))
        assert_close(model(x[0], state=second, memory=first), model(x[0], second))
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_random_features_are_drawn_when_a_sequence_starts():
    model, x = recurrent("linear", n_layers=1, feature_map=Favor), torch.randn(1, WIDTH)
    _, state = model(x)
    omega = next(model.buffers()).clone()
    model(x, state)
    assert torch.equal(next(model.buffers()), omega)
    model(x)
    assert not torch.equal(next(model.buffers()), omega)


@torch.no_grad()
def test_a_long_bfloat16_run_stays_accurate():
    attention, zero, state = RecurrentLinearAttention(1), torch.zeros(1, 1, 1).bfloat16(), None
    for t in range(290):
        y, state = attention(zero, zero, zero + (t >= 256), state)
    assert y.dtype == torch.bfloat16 and state[1].item() == 290
    assert y.item() == pytest.approx(34 / 290, rel=2**-8)


@pytest.mark.parametrize("name", CAUSAL_TYPES)
@pytest.mark.parametrize("cross", ["full", "linear"])
@torch.no_grad()
def test_bfloat16_decoders_do_not_drift(name, cross):
    model = decoder(name, cross, RecurrentDecoderBuilder, n_layers=1, rotary=True)
    x, memory = torch.randn(1, 304, WIDTH), torch.randn(1, 4, WIDTH)
    expected = model.prefill(x, memory)[0][:, 300:]
    model, x, memory = model.bfloat16(), x.bfloat16(), memory.bfloat16()
    y, _ = steps(model, x[:, 300:], memory, state=model.prefill(x[:, :300], memory)[1])
    assert_close(y.float(), expected, rtol=0, atol=8 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("names", [["full", "linear"], ["local", "retention"]])
@torch.no_grad()
def test_a_step_exports_for_any_length_of_cache(names):
    model, x = recurrent(names, rotary=True), torch.randn(2, 9, WIDTH)
    _, short = model.prefill(x[:, :2])
    cached = {2: torch.export.Dim.DYNAMIC}
    dynamic = None, [[cached, cached, None], [None] * 3]
    exported = torch.export.export(model, (x[:, 3], short), dynamic_shapes=dynamic).module()
    _, long = steps(model, x[:, :8])
    assert_close(exported(x[:, 8], long), model(x[:, 8], long))


@pytest.mark.parametrize("cross", ["full", "linear"])
@pytest.mark.parametrize("prompt", [False, True])
def test_a_decoder_remembers_the_padding_of_its_memory(cross, prompt):
    model, lengths = decoder("full", cross, RecurrentDecoderBuilder), LengthMask([6, 2])
    x, memory = torch.randn(2, 4, WIDTH), torch.randn(2, 6, WIDTH)
    expected = steps(model, x, memory, lengths)[0][:, 1:]
    _, state = (model.prefill if prompt else partial(steps, model))(x[:, :1], memory, lengths)
    assert_close(steps(model, x[:, 1:], memory, state=state)[0], expected)
    assert_close(steps(model, x[:, 1:], None, state=state)[0], expected)
    assert_close(model.prefill(x[:, 1:], memory, state=state)[0], expected)
    beams = [1, 1, 0]
    state, memory, lengths = reorder_state([state, memory, lengths], beams)
    for context in (memory,), (memory, lengths):
        assert_close(steps(model, x[beams, 1:], *context, state=state)[0], expected[beams])


def test_reorder_state_reorders_masks():
    lengths = reorder_state(LengthMask([6, 2], max_len=7), [1, 1])
    assert lengths.lengths.tolist() == [2, 2] and lengths.shape == (2, 7)
    holes = torch.tensor([[True, False, True], [False, True, True]])
    assert torch.equal(reorder_state(FullMask(holes), [1, 0, 0]).bool_matrix, holes[[1, 0, 0]])


@pytest.mark.parametrize("start", [20_000_000, 2**31 - 16])
def test_rotary_holds_far_into_a_stream(start):
    model, x = recurrent("local", rotary=True), 3 * torch.randn(1, 16, WIDTH)
    _, state = model.prefill(x[:, :1])
    far = [[*layer[:-1], layer[-1] + start] for layer in state]
    # By then the first token, whose position did not move, is out of reach.
    assert_close(steps(model, x, state=far)[0][:, 8:], model.prefill(x, state)[0][:, 8:])


def test_check_state_prefers_the_new_name():
    assert check_state() is None and check_state([2]) == [2]
    with pytest.warns(DeprecationWarning):
        assert check_state(memory=[1]) == [1] and check_state([2], [1]) == [2]


@torch.no_grad()
def test_a_state_that_lost_its_padding_needs_the_mask():
    model, lengths = decoder("full", "full", RecurrentDecoderBuilder), LengthMask([6, 2])
    x, memory = torch.randn(2, WIDTH), torch.randn(2, 6, WIDTH)
    _, state = model(x, memory, lengths)
    expected, rebuilt = model(x, memory, lengths, state)[0], tree_map(torch.clone, state)
    assert_close(model(x, memory, state=pickle.loads(pickle.dumps(state)))[0], expected)
    assert_close(model(x, memory, lengths, rebuilt)[0], expected)
    with pytest.raises(ValueError, match="memory_length_mask is missing"):
        model(x, memory, state=rebuilt)
    _, state = model(x, memory)
    assert_close(
        model(x, memory, state=tree_map(torch.clone, state)), model(x, memory, state=state)
    )


def beam_search_state(mode):
    model = decoder("full", "full", RecurrentDecoderBuilder, n_layers=1)
    x, memory = torch.randn(4, 9, WIDTH), torch.randn(2, 6, WIDTH)
    with mode():
        _, state = model.prefill(x[:2, :2], memory, LengthMask([6, 2]))
        _, state = steps(model, x[:, 2:4], None, state=reorder_state(state, [0, 0, 1, 1]))
    return model, x, state


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_beam_step_copies_its_own_keys_once_and_the_memory_never(mode):
    model, x, state = beam_search_state(mode)
    with mode():
        for t, beams in enumerate([[1, 0, 3, 3], [0, 0, 3, 2], [1, 1, 2, 2], [2, 1, 0, 3]], 4):
            expected = model(x[:, t], None, state=state)[0][beams]
            moved = reorder_state(state, beams)
            y, following = model(x[beams, t], None, state=moved)
            assert_close(y, expected)
            for old, new in zip(moved[0][0], following[0][0], strict=True):
                assert new.data_ptr() == old.data_ptr()
            for old, new in zip(state[0][1], following[0][1], strict=True):
                assert (new.data_ptr() == old.data_ptr()) == (t < 7)  # The last mixes the texts.
            state = following


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_memory_that_was_edited_is_reordered_after_all(mode):
    _, _, state = beam_search_state(mode)
    with mode():
        for x in state[0][1]:
            x[0] = 7
        for old, new in zip(state[0][1], reorder_state(state, [1, 0, 2, 3])[0][1], strict=True):
            assert torch.equal(new, old[[1, 0, 2, 3]])


@pytest.mark.parametrize("name", CAUSAL_TYPES)
@torch.no_grad()
def test_a_state_knows_whether_it_can_be_truncated(name):
    model, x = recurrent(name, n_layers=1, rotary=True), torch.randn(2, 9, WIDTH)
    _, state = model.prefill(x[:, :6])
    whole = LayerState.after_prefill(state[0]).after_steps(
        steps(model, x[:, 6:], state=state)[1][0]
    )
    assert whole.can_truncate == (name in ("full", "gated-full", "block-sparse"))
    if whole.can_truncate:
        start = whole.truncate(4)
        assert start.tensors[0].data_ptr() in whole.memory()
        assert_close(model(x[:, 4], [start.tensors])[0], model.prefill(x)[0][:, 4])
