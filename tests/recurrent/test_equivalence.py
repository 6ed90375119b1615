"""For every causal type and option: one parallel pass = prefill then steps = prefill in pieces."""

import itertools
import random

import pytest
import torch
from model_helpers import CAUSAL_TYPES, WIDTH, decoder, encoder, leaves, steps
from torch.testing import assert_close

from fast_transformers.feature_maps import Favor
from fast_transformers.masking import LengthMask, TriangularCausalMask
from fast_transformers.utils import to_recurrent

SINGLE_OPTIONS = [
    {"rotary": True},
    {"n_kv_heads": 2},
    {"norm_first": True},
    {"normalization": "rms"},
    {"activation": "swiglu"},
]
ALL_OPTIONS = {name: value for option in SINGLE_OPTIONS for name, value in option.items()}
TYPES = [*CAUSAL_TYPES, ["delta", "full"]]


def random_pieces(rng, length):
    """Slices that cover the length. Some are empty."""
    cuts = [0, *sorted(rng.choices(range(length + 1), k=3)), length]
    return [slice(*ends) for ends in itertools.pairwise(cuts)]


def check_all_ways_agree(rng, parallel, twin, x, *context):
    cut = rng.randrange(x.shape[1])
    prompt, state = twin.prefill(x[:, :cut], *context)
    rest, stepped_state = steps(twin, x[:, cut:], *context, state=state)
    assert_close(torch.cat([prompt, rest], 1), parallel)

    outputs, state = [], None
    for piece in random_pieces(rng, x.shape[1]):
        y, state = twin.prefill(x[:, piece], *context, state=state)
        outputs.append(y)
    assert_close(torch.cat(outputs, 1), parallel)
    # A cache keeps what its padding held.
    assert_close(leaves(state), leaves(stepped_state), equal_nan=True)


@pytest.mark.parametrize("options", [{}, *SINGLE_OPTIONS, ALL_OPTIONS], ids=",".join)
@pytest.mark.parametrize("name", TYPES, ids=str)
@torch.no_grad()
def test_encoder(name, options):
    rng = random.Random(f"{name} {options}")
    model = encoder(name, local_context=rng.randint(1, 8), **options).double()
    x = torch.randn(2, rng.randint(2, 14), WIDTH, dtype=torch.float64)
    check_all_ways_agree(rng, model(x, TriangularCausalMask(x.shape[1])), to_recurrent(model), x)


@pytest.mark.parametrize("name", CAUSAL_TYPES)
@torch.no_grad()
def test_across_tile_edges_on_each_back_end(backend, name):
    model, x = encoder(name, n_layers=1, **ALL_OPTIONS), torch.randn(2, 70, WIDTH)
    twin, parallel = to_recurrent(model), model(x, TriangularCausalMask(70))
    first, state = twin.prefill(x[:, :2])
    second, state = twin.prefill(x[:, 2:67], state)
    third, _ = steps(twin, x[:, 67:], state=state)
    assert_close(torch.cat([first, second, third], 1), parallel)


@pytest.mark.parametrize("cross", ["full", "linear"])
@pytest.mark.parametrize("name", TYPES, ids=str)
@torch.no_grad()
def test_decoder(name, cross):
    model = decoder(name, cross, cross_n_heads=3, **ALL_OPTIONS).double()
    x, memory = torch.randn(2, 7, WIDTH).double(), torch.randn(2, 5, 12).double()
    memory[1, 2:] = torch.nan
    lengths = LengthMask([5, 2])
    parallel = model(x, memory, TriangularCausalMask(7), memory_length_mask=lengths)
    rng = random.Random(f"{name} {cross}")
    check_all_ways_agree(rng, parallel, to_recurrent(model), x, memory, lengths)


@torch.no_grad()
def test_random_features():
    favor = Favor.factory(n_dims=8, deterministic_eval=True)
    model = decoder("causal-linear", "linear", feature_map=favor).double()
    x, twin = torch.randn(2, 7, WIDTH).double(), to_recurrent(model)
    check_all_ways_agree(random.Random(0), model(x, x), twin, x, x)


@pytest.mark.parametrize("name", TYPES, ids=str)
@pytest.mark.parametrize("is_decoder", [False, True])
@torch.no_grad()
def test_padded_pieces_equal_each_sample_alone(name, is_decoder):
    """Each piece is padded with NaN on both sides, by other amounts in each sample."""
    rng = random.Random(f"{name} {is_decoder}")
    model = (decoder if is_decoder else encoder)(name, **ALL_OPTIONS).double()
    twin, context = to_recurrent(model), [torch.randn(3, 4, WIDTH).double()] * is_decoder
    inputs, outputs, masks, state = [], [], [], None
    for _ in range(3):
        spans = torch.tensor([sorted(rng.choices(range(7), k=2)) for _ in range(3)])
        real = (spans[:, :1] <= torch.arange(6)) & (torch.arange(6) < spans[:, 1:])
        x = torch.randn(3, 7, WIDTH).double()
        x[:, :6][~real] = torch.nan
        prompt, state = twin.prefill(x[:, :6], *context, state=state, length_mask=real)
        step, state = steps(twin, x[:, 6:], *context, state=state)
        inputs.append(x)
        outputs += [prompt, step]
        masks += [real, torch.ones(3, 1, dtype=torch.bool)]
    x, y, real = (torch.cat(parts, 1) for parts in (inputs, outputs, masks))
    for n in range(3):
        alone = x[n, real[n]][None]
        mask = TriangularCausalMask(alone.shape[1])
        assert_close(y[n, real[n]], model(alone, *[memory[[n]] for memory in context], mask)[0])


@pytest.mark.parametrize("name", CAUSAL_TYPES)
def test_gradients_flow_through_states(name):
    model = encoder(name, rotary=True).double()
    twin, x = to_recurrent(model), torch.randn(2, 6, WIDTH, dtype=torch.float64, requires_grad=True)
    stepped, _ = steps(twin, x[:, 2:], state=twin.prefill(x[:, :2])[1])
    parallel = model(x, TriangularCausalMask(6))[:, 2:]
    wrt, cotangent = [x, *model.parameters()], torch.randn_like(parallel)
    assert_close(*(torch.autograd.grad(y, wrt, cotangent) for y in (stepped, parallel)))
