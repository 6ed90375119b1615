"""`quantize(model, attention=True)` reaches the attention of any model."""

import copy
import pickle
from contextlib import contextmanager

import pytest
import torch
from backends.native.harness import BUILDS, spying
from families.drawn import draw
from models.helpers import PROMPTS, small_model
from torch import nn

from fast_transformers import quantize, swap_attention, use_backend
from fast_transformers.models import LanguageModel

pytestmark = pytest.mark.skipif(not BUILDS, reason="It counts the calls of native kernels.")


@contextmanager
def products():
    """For each call of a softmax kernel, whether it was in bytes."""
    found = []

    def note(kernel, fields):
        found.extend([bool(fields["int8"])] if kernel.endswith("softmax") else [])

    with spying(note):
        yield found


def both(model, **options):
    floats, rounded = copy.deepcopy(model), copy.deepcopy(model)
    quantize(floats, **options), quantize(rounded, attention=True, **options)
    return floats, rounded


def assert_near(found, expected):
    assert 0 < (found - expected).norm() < 0.08 * expected.norm()


@torch.no_grad()
@pytest.mark.parametrize("family", ["bert", "modernbert", "llama", "gpt2", "t5"])
def test_a_counterpart_and_its_replays(family):
    model, inputs = draw(family, 0)
    floats, rounded = both(model)
    with products() as found:
        results = [rounded(**inputs, use_cache=False)[0] for _ in range(4)]
    assert any(found) and torch.equal(results[0], results[-1])
    assert_near(results[0], floats(**inputs, use_cache=False)[0])


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "t5"])
def test_a_counterparts_cache_holds_bytes_and_gives_floats(family):
    model, inputs = draw(family, 1)
    name = "decoder_input_ids" if family == "t5" else "input_ids"
    ids, rest = inputs[name], {"input_ids": inputs["input_ids"]} if family == "t5" else {}
    results = []
    for one in both(model):
        cache = one(**rest, **{name: ids[:, :4]}, use_cache=True).cache
        steps = [one(**rest, **{name: x}, cache=cache)[0] for x in ids[:, 4:].split(1, 1)]
        layer = getattr(cache, "self_attention_cache", cache).layers[0]
        results.append((layer._place[0].buffer.dtype, torch.cat(steps, 1), layer.keys))
    assert [x[0] for x in results] == [torch.float32, torch.int8]
    assert_near(results[1][1], results[0][1]), assert_near(results[1][2], results[0][2])
    given = {x: y for x, y in inputs.items() if not x.startswith("decoder")}
    assert len(one.generate(**given, num_beams=3, max_new_tokens=4)) == 3


@torch.no_grad()
def test_a_layer_with_a_large_key_bias_keeps_its_floats():
    model, inputs = draw("qwen2", 0)
    model.model.layers[0].self_attn.k_proj.bias[0] += 300
    cache = both(model)[1](inputs["input_ids"], use_cache=True).cache
    assert [x._place[0].buffer.dtype for x in cache.layers[:2]] == [torch.float32, torch.int8]


class Own(nn.Module):
    def forward(self, x):
        heads = x.unflatten(2, (2, -1)).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


@pytest.mark.parametrize("build", [Own, lambda: nn.TransformerEncoderLayer(64, 2, 64, 0.0)])
def test_the_routes_of_other_models(build):
    torch.manual_seed(0)
    (floats, rounded), x = both(nn.Sequential(build()).eval()), torch.randn(20, 20, 64)
    with use_backend("native"):
        with torch.no_grad(), products() as found:
            assert_near(pickle.loads(pickle.dumps(rounded))(x), floats(x))
        assert found == [True, False]
        assert torch.equal(rounded(x.requires_grad_()), floats(x))  # A gradient needs floats.


@torch.no_grad()
@pytest.mark.parametrize("skip_padding", [False, True])
def test_a_model_of_transformers_without_its_counterpart(skip_padding):
    model, inputs = draw("bert", 0, num_hidden_layers=2)
    model.base_model.embeddings.register_forward_hook(lambda *_: None)
    floats, rounded = both(model, skip_padding=skip_padding, exclude=["*.layer.1"])
    with use_backend("native"), products() as found:
        result = rounded(**inputs)[0]
    assert found == [True, False]
    assert_near(result[0], floats(**inputs)[0][0])


@torch.no_grad()
def test_transformers_saves_and_loads_it(tmp_path):
    model, inputs = draw("llama", 0, num_hidden_layers=2)
    quantize(model, attention=True, exclude=["*.layers.1.self_attn"])
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    output = loaded(**inputs, use_cache=True)
    assert torch.equal(output[0], model(**inputs, use_cache=True)[0])
    dtypes = [x._place[0].buffer.dtype for x in output.cache.layers]
    assert dtypes == [torch.int8, torch.float32]


@torch.no_grad()
def test_a_language_model(tmp_path):
    floats, rounded = both(small_model(["full", "full"]))
    tokens = torch.arange(40).view(2, 20) % 11
    assert_near(rounded(tokens), floats(tokens))
    compiled = torch.compile(rounded, backend="eager", fullgraph=True)
    with products() as found:
        compiled(tokens)
    assert found == [True, True]
    assert rounded.generate(PROMPTS, 8) == floats.generate(PROMPTS, 8, cache_dtype=torch.int8)
    with products() as found:
        small_model(["full", "full"]).generate(PROMPTS[:1], 2, cache_dtype=torch.int8)
    assert found[-2:] == [True, True]
    rounded.save_pretrained(tmp_path)
    loaded = LanguageModel.from_pretrained(tmp_path)
    quantize(loaded, attention=True)
    assert torch.equal(loaded(tokens), rounded(tokens))
    for name, options in (
        ("local", {"local_context": 8, "global_tokens": 2}),
        ("block-sparse", {"block_size": 4, "n_blocks": 3}),
    ):
        swap_attention(rounded, name, **options)
        with products() as found:
            rounded(tokens)
        assert sum(found) == 2 and len(rounded.generate(tokens, 5)[0]) == 5


@torch.no_grad()
def test_a_decoder_that_leaves_its_counterpart_attends_in_floats(tmp_path):
    model, inputs = draw("qwen2", 0, num_hidden_layers=2)
    floats, model = both(model)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    quantize(loaded)
    with use_backend("native"):
        models = floats, model, copy.deepcopy(model), loaded
        exact, *others = (x(inputs["input_ids"], output_hidden_states=True)[0] for x in models)
    assert all(torch.equal(x, exact) for x in others)


@pytest.mark.parametrize("training", [False, True])
def test_excluded_layers_generate_in_floats(training):
    model = small_model(["full", "full"]).train(training)
    quantize(model, attention=True, exclude=["*.layers.0"])
    with products() as found:
        model.generate(PROMPTS[:1], 2)
    assert found[-4:] == [False, True] * 2  # The prompt, and a step.


@torch.no_grad()
def test_a_swap_to_a_composed_type_keeps_each_layers_setting():
    model = both(small_model(["full", "full"]), exclude=["*.layers.0"])[1]
    swap_attention(model, "conditional-full:local", local_context=8)
    with products() as found:
        model(torch.arange(40).view(2, 20) % 11)
    assert found == [False, True]
