"""A stack's pass is one native call, which gives what the modules would after any edit."""

import copy
import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from model_helpers import CAUSAL_TYPES, WIDTH, decoder, encoder
from pass_helpers import as_one_call, plainly, recordings
from torch import nn
from torch.testing import assert_close

from fast_transformers._layers.quantizing import quantize_layers
from fast_transformers._replay import passes
from fast_transformers.backends.native import _library, launches
from fast_transformers.events import EventDispatcher, IntermediateOutput
from fast_transformers.feature_maps import Favor
from fast_transformers.masking import LengthMask, TriangularCausalMask

each_build = pytest.mark.parametrize("kernels", _library.supported_builds(), indirect=True)
#: Narrower layers would not be quantised.
WIDE = {"query_dimensions": 16, "value_dimensions": 16, "feed_forward_dimensions": 64}
MODERN = {"norm_first": True, "normalization": "rms", "activation": "swiglu", "rotary": True}
MODERN |= {"n_kv_heads": 2, "qk_norm": True, "bias": False, "softcap": 3, "alibi": True}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def sizes():
    """Among them, sizes that equal one another, the heads or the width."""
    rng = random.Random(0)
    return [(1, 2), (4, 4), (2, WIDTH), *((rng.randint(1, 3), rng.randint(3, 40)) for _ in "123")]


def lengths(batch, length):
    return LengthMask(torch.randint(2, length + 1, (batch,)), length)


def check(model, *args, **options):
    y, expected = as_one_call(model, *args, **options), plainly(model, *args, **options)
    assert_close(y, expected, atol=1e-5, rtol=1e-5)


@each_build
@pytest.mark.parametrize("padding", ["none", "masked", "skipped"])
@pytest.mark.parametrize(
    ("kind", "options", "causal"),
    [("full", {}, False), ("full", MODERN, True), ("local", {}, False), ("linear", {}, False)],
    ids=["full", "modern", "local", "linear"],
)
def test_an_encoder_has_one_recording(kernels, kind, options, causal, padding):
    model = encoder(kind, skip_padding=padding == "skipped", **options)
    with recordings() as made:
        for batch, length in sizes():
            mask = TriangularCausalMask(length) if causal else None
            real = None if padding == "none" else lengths(batch, length)
            check(model, torch.randn(batch, length, WIDTH), mask, real)
    assert len(made) == 1


@pytest.mark.parametrize("kind", CAUSAL_TYPES)
def test_every_causal_type_is_replayed(kind):
    model = encoder(kind)
    for batch, length in (1, 3), (2, 70):
        check(model, torch.randn(batch, length, WIDTH), TriangularCausalMask(length))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("block-sparse", {"block_size": 4, "n_blocks": 2}),
        ("exact-topk", {"topk": 6}),
        ("local", {"global_tokens": 2}),
    ],
)
def test_code_that_branches_on_a_size_is_not_replayed_at_another(kind, options):
    model = encoder(kind, **options)
    for length in 3, 40, 5:
        x = torch.randn(2, length, WIDTH)
        assert torch.equal(model(x), plainly(model, x))


def test_a_decoder_has_one_recording():
    model = decoder()
    with recordings() as made:
        for (batch, length), (_, keys) in zip(sizes(), [(0, 2), *sizes()], strict=False):
            x, memory = torch.randn(batch, length, WIDTH), torch.randn(batch, keys, WIDTH)
            masks = TriangularCausalMask(length), lengths(batch, length), None, lengths(batch, keys)
            check(model, x, memory, *masks)
    assert len(made) == 1


def test_one_token_and_any_strides_are_served():
    model = encoder(**MODERN)
    check(model, torch.randn(3, 1, WIDTH))
    check(model, torch.randn(WIDTH, 5, 3).permute(2, 1, 0), None, (torch.rand(5, 3) < 0.7).T)
    check(model, torch.randn(1, 5, WIDTH).expand(3, 5, WIDTH), positions=torch.randint(9, (3, 5)))


def test_where_torch_multiplies_faster_it_gets_the_long_passes(monkeypatch):
    monkeypatch.setattr(_library, "is_intel", lambda: True)
    model, most = encoder(**WIDE), passes.MOST_TOKENS_BESIDE_TORCH
    check(model, torch.randn(2, most // 2, 64))
    before, x = launches.count, torch.randn(1, most + 1, 64)
    model(x)
    assert launches.count - before > 1
    quantize_layers(model)
    as_one_call(model, x)


def _listen(model):
    model.event_dispatcher.listen(IntermediateOutput, lambda event: event.x.mul_(2))


EDITS = {
    "hook": lambda x: x.layers[1].linear1.register_forward_hook(lambda *args: -args[2]),
    "weight": lambda x: x.layers[0].linear2.weight.data.normal_(),
    "data": lambda x: setattr(x.layers[0].linear2.bias, "data", torch.randn(64)),
    "option": lambda x: setattr(x.layers[0].attention.inner_attention, "softmax_temp", 3.0),
    "child": lambda x: setattr(x, "norm", nn.Tanh()),
    "patch": lambda x: setattr(x, "_finish", torch.neg),
    "layer": lambda x: x.layers.pop(0),
    "int8": quantize_layers,
    "training": nn.Module.train,
    "listener": _listen,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_followed(edit):
    model, x = encoder(event_dispatcher=EventDispatcher(), **WIDE), torch.randn(2, 5, 64)
    before = as_one_call(model, x)
    EDITS[edit](model)
    with torch.random.fork_rng(devices=[]):
        y = model(x)
    assert_close(y, plainly(model, x))
    assert not torch.allclose(y, before)


def test_gradients_flow_as_ever():
    model, x = encoder(), torch.randn(2, 5, WIDTH)
    expected = as_one_call(model, x)
    with torch.enable_grad():
        assert model(x).requires_grad
        model.requires_grad_(False)
        assert_close(as_one_call(model, x), expected)
        assert model(x.requires_grad_()).requires_grad


def test_random_features_are_drawn_as_often_as_ever():
    model = encoder("linear", feature_map=Favor.factory(n_dims=8, redraw=3))
    other, x = copy.deepcopy(model), torch.randn(2, 5, WIDTH)
    for _ in range(4):
        with torch.random.fork_rng(devices=[]):
            y = model(x)
        assert torch.equal(y, plainly(other, x))


def test_bad_input_gets_its_error():
    model, x = encoder(), torch.randn(1, 6, WIDTH)
    as_one_call(model, x, cu_seqlens=torch.tensor([0, 2, 6], dtype=torch.int32))
    for boundaries in [0, 2, 9], [0, 7, 6]:
        with pytest.raises(ValueError, match="cu_seqlens"):
            model(x, cu_seqlens=torch.tensor(boundaries))
    with pytest.raises(ValueError, match="8 wide"):
        model(x[..., :8])
    with pytest.raises(ValueError, match="length_mask"):
        model(x, None, torch.arange(7)[None] < 3)


def test_threads_share_a_model():
    model = encoder()
    inputs = [torch.randn(*size, WIDTH) for size in sizes()] * 8
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.no_grad()(lambda x: as_one_call(model, x)), inputs))
    assert all(torch.equal(y, model(x)) for x, y in zip(inputs, found, strict=True))


@each_build
def test_the_kernels_threads_change_no_bit(kernels, threads):
    model = encoder(norm_first=True, **WIDE | {"feed_forward_dimensions": 512})
    quantize_layers(model)
    for x in torch.randn(1, 17, 64), torch.randn(5, 61, 64):
        threads(1)
        expected = plainly(model, x)
        threads(3)
        assert torch.equal(as_one_call(model, x), expected)


def test_a_model_is_copied_and_freed_as_ever():
    model, x = encoder(), torch.randn(2, 5, WIDTH)
    as_one_call(model, x)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        other.norm.bias += 1
        check(other, x)
    weight = weakref.ref(model.norm.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
