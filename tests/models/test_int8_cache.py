"""The int8 cache gives 16 bits to the keys or values that 8 would drown, and to no others."""

import pytest
import torch
from models.helpers import PROMPTS, small_model

from fast_transformers.functional.int8 import cache_rows
from fast_transformers.models import PromptCache
from fast_transformers.models._readers import _empty_int8_state

TOKENS = torch.arange(2 * 24).view(2, 24) ** 2 % 11
BYTES, SHORTS = torch.int8, torch.int16


def bias(name, channels):
    return lambda layer: getattr(layer, f"{name}_projection").bias[channels].add_(300)


def turning_bias(layer):
    """In the pair of channels that turns fastest, which the queries ignore."""
    layer.key_projection.bias[0] += 300
    half = layer.query_projection.out_features // layer.n_heads // 2
    layer.query_projection.weight[::half], layer.query_projection.bias[::half] = 0, 0


def other_units(layer):
    for x in layer.key_projection.parameters():
        x[1] *= 500
    for x in layer.query_projection.parameters():
        x[1] /= 500


def value_bias(layer):
    layer.value_projection.bias[2] += 300
    layer.out_projection.bias -= 300 * layer.out_projection.weight[:, 2]


CHANGES = {
    "none": (lambda layer: None, False, [BYTES, BYTES]),
    "a key bias": (bias("key", 3), False, [SHORTS, BYTES]),
    "a key bias in all channels": (bias("key", slice(None)), False, [SHORTS, BYTES]),
    "a key bias that turns": (turning_bias, True, [SHORTS, BYTES]),
    "keys in other units": (other_units, False, [SHORTS, BYTES]),
    "a value bias": (value_bias, False, [BYTES, SHORTS]),
}


@pytest.fixture(params=CHANGES)
def changed(request):
    """A model, and the dtypes that its first cache should have."""
    change, rotary, dtypes = CHANGES[request.param]
    model = small_model(["full", "full"], rotary=rotary)
    with torch.no_grad():
        change(model.encoder.layers[0].attention)
    return model, dtypes


@torch.no_grad()
def test_a_large_channel_spoils_nothing(changed):
    model, dtypes = changed
    twin, x = model._decoding().twin, model.embedding(TOKENS)
    found, state = twin.encoder.prefill(x[:, :16], _empty_int8_state(twin, TOKENS))
    for token in x[:, 16:].unbind(1):
        y, state = twin.encoder(token, state)
        found = torch.cat([found, y[:, None]], 1)
    expected, _ = twin.encoder.prefill(x)
    assert (found - expected).norm() < 0.02 * expected.norm()
    assert [x.dtype for entry in state for x in entry[:2]] == [*dtypes, BYTES, BYTES]


def test_neither_a_batch_nor_a_prompt_cache_changes_the_tokens(changed):
    model, cache = changed[0], PromptCache()
    alone = [model.generate([x], 12, cache_dtype=BYTES)[0] for x in PROMPTS]
    assert model.generate(PROMPTS, 12, cache_dtype=BYTES) == alone
    model.generate([[*x[:-1], 1, 2] for x in PROMPTS], 2, cache=cache, cache_dtype=BYTES)
    assert model.generate(PROMPTS, 12, cache=cache, cache_dtype=BYTES) == alone


@torch.no_grad()
def test_a_stored_state_goes_on_in_its_own_dtype(changed):
    twin = changed[0]._decoding().twin
    x = twin.embedding(TOKENS)
    _, floats = twin.encoder.prefill(x[:, :-1])
    stored = [[*map(cache_rows, entry[:2]), *entry[2:]] for entry in floats]
    _, state = twin.encoder(x[:, -1], stored)
    assert state[0][0].dtype is BYTES and torch.equal(state[0][0][:, :, :-1], stored[0][0])
