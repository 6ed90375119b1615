"""A quantised model is close to the float one, and refuses whatever it cannot do."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from int8_helpers import error, network
from integrations.huggingface.tiny import batch, build
from models.helpers import PROMPTS, greedy
from models.test_pretrained import HYBRID, TOKENS, published
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.weight_norm import WeightNorm
from torch.testing import assert_close

from fast_transformers import accelerate, quantize, swap_attention, use_backend
from fast_transformers._layers.quantized import Quantized
from fast_transformers.backends.int8 import pack, packed_shape
from fast_transformers.models import LanguageModel, PromptCache


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("family", ["bert", "modernbert", "llama", "gpt2", "t5", "mamba"])
@torch.no_grad()
def test_transformers_models(family, skip_padding, any_padding):
    model, inputs = build(family), batch("right")
    real = inputs["attention_mask"].bool()
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if family == "t5" else {}
    expected = model(**inputs).logits[real]
    accelerate(model)
    handle = quantize(model, skip_padding=skip_padding)
    assert 0 < error(model(**inputs).logits[real], expected) < 0.1
    assert "int8 product (calls" in str(handle)
    assert ("skipping padding (calls" in str(handle)) == skip_padding or family == "mamba"


def test_torchs_encoder_and_a_lone_layer():
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    for model in nn.TransformerEncoder(layer, 2).eval(), nn.Linear(64, 64):
        for x in torch.randn(2, 5, 64), torch.randn(8, 100, 64):
            ours = copy.deepcopy(model)
            quantize(ours)
            with torch.no_grad():
                assert 0 < error(ours(x), model(x)) < 0.02
            assert error(ours(x), model(x)) < 0.02


def test_the_floats_are_freed_ties_stay_and_the_handle_tells():
    model = nn.ModuleList([nn.Embedding(80, 64), nn.Linear(64, 80), network(), nn.GRU(4, 4)])
    model[1].weight = model[0].weight
    old = weakref.ref(model[0].weight)
    handle = quantize(model)
    gc.collect()
    assert old() is None and model[0].weight is model[1].weight
    sizes = (80, 64), (96, 64), (64, 96)
    assert handle.bytes_saved == sum(4 * a * b - math.prod(packed_shape(a, b)) for a, b in sizes)
    assert "elsewhere" not in str(handle)
    for line in "3 × Linear", "1 × Embedding", "1 × Linear: it is too small", "GRU: it is not":
        assert line in str(handle)
    with pytest.raises(RuntimeError, match="cannot be undone"):
        handle.remove()
    with pytest.raises(IndexError):
        model[0](torch.tensor([80]))


CHANGES = {
    "gradient": lambda m: m.requires_grad_(),
    "gradient by attribute": lambda m: setattr(m[0].weight, "requires_grad", True),
    "integers": lambda m: m.type(torch.int32),
    "out": lambda m: torch.zeros(96, 64, out=m[0].weight),
    "not finite": lambda m: m[0].weight.add_(torch.inf),
    "in place": lambda m: m[0].weight.clamp_(0),
    "inplace": lambda m: nn.functional.relu(m[0].weight, inplace=True),
    "overload": lambda m: torch.ops.aten.clamp_.default(m[0].weight, 0),
    "max_norm": lambda m: nn.functional.embedding_bag(torch.eye(2).int(), m[0].weight, max_norm=1),
    "dlpack": lambda m: torch.from_dlpack(m[0].weight),
    "prune": lambda m: prune.l1_unstructured(m[0], "weight", 0.5),
    "weight_norm": lambda m: nn.utils.parametrizations.weight_norm(m[0]),
    "old weight_norm": lambda m: WeightNorm.apply(m[0], "weight", 0),
    "spectral_norm": lambda m: nn.utils.spectral_norm(m[0]),
    "functional_call": lambda m: torch.func.functional_call(m, m.state_dict(), torch.ones(1, 64)),
    "fx": torch.fx.symbolic_trace,
    "data": lambda m: m[0].weight.data.zero_(),
    "resize": lambda m: setattr(m[0].weight, "data", torch.zeros(97, 64)),
    "item": lambda m: m[0].weight.data.__setitem__(0, 1),
    "view": lambda m: m[0].weight[0].detach().zero_(),
    "init": lambda m: nn.init.normal_(m[0].weight),
    "assign": lambda m: setattr(m[0], "weight", nn.Parameter(torch.zeros(96, 64))),
    "load": lambda m: m.load_state_dict(network().state_dict(), strict=False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_cannot_be_done_says_so(change):
    quantize(model := network())
    before = model[0].weight.dequantize()
    with pytest.raises(RuntimeError, match="quantised layer cannot"):
        CHANGES[change](model)
    assert torch.equal(model[0].weight, before) and not model[0].weight.requires_grad


@torch.no_grad()
def test_copies_hooks_dtypes_and_state_dicts():
    model, other, x = network(), network(), torch.randn(3, 64)
    quantize(model), quantize(other)
    expected = model(x)
    other.load_state_dict(model.state_dict())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for twin in other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled:
        assert_close(twin(x), expected)
    with use_backend("portable"):
        assert_close(model(x), expected)
    with pytest.raises(RuntimeError, match="size mismatch"):
        network().load_state_dict(model.state_dict(), strict=False)
    assert error(other.bfloat16()(x.bfloat16()), expected) < 0.05
    assert error(nn.functional.linear(x, model[0].weight, model[0].bias), model[0](x)) < 0.02
    model[2].register_forward_hook(lambda *call: 0 * call[2])
    assert_close(model(x), model[3].bias.expand(3, 2))


@pytest.mark.parametrize(("family", "fields"), [("llama", {}), ("qwen3_5_text", HYBRID)])
def test_a_language_model(tmp_path, family, fields, launched):
    published(tmp_path, family, tie_word_embeddings=True, **fields)
    floats, model = (LanguageModel.from_pretrained(tmp_path, quantize=x) for x in (False, True))
    assert 0 < error(model(TOKENS), floats(TOKENS)) < 0.1
    assert model.generate(PROMPTS, 5) == [greedy(model, x, 5) for x in PROMPTS]
    assert_close(model.loss(TOKENS), floats.loss(TOKENS), atol=0.1, rtol=0)
    floats.save_pretrained(tmp_path / "floats")
    model.save_pretrained(tmp_path / "int8")
    quantize(floats)
    loaded = [
        LanguageModel.from_pretrained(tmp_path / x, quantize=x == "floats")
        for x in ("floats", "int8")
    ]
    for other in floats, *loaded:
        assert isinstance(other.head, Quantized) and other.head.weight is other.embedding.weight
        assert torch.equal(other(TOKENS), model(TOKENS))
    with pytest.raises(ValueError, match="Quantized"):
        model.save_pretrained(tmp_path / "theirs", format="transformers")

    steps = model.stream(PROMPTS, 9, temperature=1, top_p=0.9, cache_dtype=torch.int8)
    for _ in range(5):
        next(steps)
    launched.clear()
    list(steps)
    assert launched == ["replay"] * 4
    assert len(swap_attention(model, "gla").generate(PROMPTS, 2)) == 3


WRITES = {
    "add": lambda weight, delta: weight.data.add_(delta),
    "copy": lambda weight, delta: weight.copy_(weight + delta),
    "data": lambda weight, delta: setattr(weight, "data", weight + delta),
    "bytes": lambda weight, delta: weight.packed.data.copy_(pack(weight + delta)),
}


@pytest.mark.parametrize("write", WRITES)
def test_replay_and_the_prompt_cache_notice_a_changed_weight(tmp_path, write):
    published(tmp_path, "llama")
    model, cache = LanguageModel.from_pretrained(tmp_path, quantize=True), PromptCache()
    before = model.generate(PROMPTS, 5, cache=cache)
    assert cache.tokens == [[*x, *y[:-1]] for x, y in zip(PROMPTS, before, strict=True)]
    weight = model.encoder.layers[0].attention.value_projection.weight
    WRITES[write](weight, torch.randn(weight.shape))
    expected = [greedy(model, x, 5) for x in PROMPTS]
    assert model.generate(PROMPTS, 5, cache=cache) == model.generate(PROMPTS, 5) == expected
    assert expected != before


def test_a_stream_notices_a_merge(tmp_path):
    published(tmp_path, "llama")
    model = LanguageModel.from_pretrained(tmp_path, quantize=True)
    steps = model.stream(PROMPTS[:1], 9)
    text = [*PROMPTS[0], *(next(steps)[0] for _ in range(4))]
    weight = model.encoder.layers[0].attention.value_projection.weight
    weight += torch.randn(weight.shape)
    assert [x for (x,) in steps] == greedy(model, text, 5)


@pytest.mark.parametrize(
    ("exclude", "floats"),
    [
        ("lm_head", 1),
        (["model.layers.0"], 7),
        (iter(["*.mlp", "*_head"]), 7),
        (("*.layers.?.self_attn.[qk]_proj",), 4),
    ],
)
def test_exclude(exclude, floats):
    handle = quantize(model := build("llama"), exclude=exclude)
    assert sum(type(x) is nn.Linear for x in model.modules()) == floats
    assert f"{floats} × Linear: it is excluded" in str(handle)


def test_an_excluded_head_keeps_its_tie_and_a_wrong_name_changes_nothing():
    model = build("llama", tie_word_embeddings=True)
    with pytest.raises(ValueError, match=r"Did you mean '\*\.q_proj'"):
        quantize(model, exclude=["lm_head", "q_proj"])
    with pytest.raises(TypeError, match="must be names"):
        quantize(model, exclude=[model.lm_head])
    assert not any(isinstance(x, Quantized) for x in model.modules())
    quantize(model, exclude=["lm_head"])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert type(model.lm_head.weight) is nn.Parameter


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("length", [6, 80])
@torch.no_grad()
def test_torchs_encoder_keeps_what_it_gave_for_padding(length, hooked):
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2, nn.LayerNorm(64)).eval(), torch.randn(8, length, 64)
    nn.init.normal_(model.norm.bias)
    if hooked:
        model.layers[0].linear1.register_forward_hook(lambda *_: None)
    right = torch.arange(length) >= torch.linspace(length, 2, 8).long()[:, None]
    masks = right, right.flip(1)  # torch strips only the first.
    expected = [model(x, src_key_padding_mask=mask) for mask in masks]
    quantize(model)
    found = [model(x, src_key_padding_mask=mask) for mask in masks]
    assert torch.equal(found[0][right], expected[0][right])
    assert all(0 < error(*pair) < 0.02 for pair in zip(found, expected, strict=True))
