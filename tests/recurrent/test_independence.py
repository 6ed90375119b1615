"""A sequence's steps depend on its own state and tokens, and equal the parallel pass."""

import copy
import pickle

import pytest
import torch
from model_helpers import WIDTH, decoder, encoder, steps
from torch import nn
from torch.testing import assert_close

from fast_transformers.attention import AttentionLayer, FullAttention
from fast_transformers.classic import GlobalGate, MultiHeadAttention
from fast_transformers.feature_maps import Favor
from fast_transformers.masking import TriangularCausalMask
from fast_transformers.utils import reorder_state, to_recurrent

REAL = torch.tensor([[1, 1, 1, 0, 0, 1, 0, 1, 1, 1], [0, 0, 1, 1, 0, 1, 1, 1, 1, 1]]).bool()


@pytest.mark.parametrize("cross", [False, True])
def test_a_state_keeps_its_random_features(cross):
    favor, x = {"feature_map": Favor.factory(n_dims=8)}, torch.randn(2, 6, WIDTH)
    model = (
        decoder("causal-linear", "linear", **favor) if cross else encoder("causal-linear", **favor)
    )
    twin, memory = to_recurrent(model), [x.flip(1)] * cross
    state = twin.prefill(x[:, :5], *memory)[1]
    expected = twin(x[:, 5], *memory, state=state)[0]
    twin.prefill(x, *memory), model(x, *memory)
    assert_close(twin(x[:, 5], *memory, state=pickle.loads(pickle.dumps(state)))[0], expected)
    second = [part[1:] for part in memory]
    assert_close(twin(x[1:, 5], *second, state=reorder_state(state, [1]))[0], expected[1:])


def test_states_with_different_features_cannot_be_joined():
    twin = to_recurrent(encoder("causal-linear", n_layers=1, feature_map=Favor.factory()))
    x = torch.randn(1, 3, WIDTH)
    joined = [list(map(torch.cat, zip(*(twin.prefill(x)[1][0] for _ in range(2)), strict=True)))]
    with pytest.raises(ValueError, match="different random features"):
        twin(torch.randn(2, WIDTH), joined)


@pytest.mark.parametrize("options", [{"local_context": 8}, {"local_context": 64, "alibi": True}])
@pytest.mark.parametrize("pieces", [[8], [3, 5]])
def test_a_hole_counts_as_in_the_parallel_pass(options, pieces):
    model, x, real = encoder("local", **options), torch.randn(2, 10, WIDTH), REAL.clone()
    real[0, 3] |= len(pieces) > 1  # Padding at the end of a piece takes up no room.
    twin, state, found = to_recurrent(model), None, []
    for piece, mask in zip(x[:, :8].split(pieces, 1), real[:, :8].split(pieces, 1), strict=True):
        y, state = twin.prefill(piece, state, length_mask=mask)
        found.append(y)
    y = torch.cat([*found, steps(twin, x[:, 8:], state=state)[0]], 1)
    assert_close(y[real], model(x, TriangularCausalMask(10), real)[real])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_twin_follows_its_copied_model(duplicate):
    first, x = encoder(causal=True), torch.randn(1, 6, WIDTH)
    model, twin = duplicate((first, to_recurrent(first)))
    model.layers[0].linear1, model.layers[1].norm_first = (
        copy.deepcopy(first.layers[1].linear1),
        True,
    )
    assert_close(twin.prefill(x)[0], model(x))
    assert not torch.allclose(first(x), model(x))


def test_a_compiled_twin_follows_its_model():
    model, x = encoder(n_layers=1, causal=True), torch.randn(1, 1, WIDTH)
    compiled = torch.compile(to_recurrent(model), backend="eager", fullgraph=True)
    for name, value in ("norm_first", False), ("norm_first", True), ("norm2", nn.Identity()):
        setattr(model.layers[0], name, value)
        assert_close(compiled(x[:, 0])[0], model(x)[:, 0])


CALLS = {
    "memory": (decoder, lambda m, x, y: m(y, x, memory_length_mask=REAL)),
    "recurrent memory": (lambda: to_recurrent(decoder()), lambda m, x, y: m.prefill(y, x, REAL)[0]),
    "prompt": (lambda: to_recurrent(encoder()), lambda m, x, y: m.prefill(x, length_mask=REAL)[0]),
    "layer": (
        lambda: AttentionLayer(FullAttention(), WIDTH, 2),
        lambda m, x, y: m(x, x, x, None, None, REAL),
    ),
    "textbook": (
        lambda: MultiHeadAttention(2, WIDTH, 4, 4),
        lambda m, x, y: m(x, x, x, ~REAL[:, None])[0],
    ),
    "gate": (lambda: GlobalGate(WIDTH), lambda m, x, y: m(x, x, mask=~REAL)),
}


@pytest.mark.parametrize("name", CALLS)
def test_nan_in_padding_reaches_no_gradient(name):
    (make, call), (x, y), found = CALLS[name], torch.randn(2, 2, 10, WIDTH), []
    model = make().eval()
    for filler in 0, torch.nan:
        loss = call(model, x.where(REAL[..., None], filler), y)[REAL].sin().sum()
        found.append(torch.autograd.grad(loss, list(model.parameters())))
    assert_close(*found)
