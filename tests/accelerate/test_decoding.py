"""transformers' `generate` through a counterpart, whose states its cache holds."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from backends.native.harness import BUILDS, running_on, spying
from families.drawn import DECODERS, ENCODER_DECODERS, VOCABULARY, draw
from torch.testing import assert_close
from transformers import DynamicCache, EncoderDecoderCache, StaticCache
from transformers.cache_utils import DynamicLayer

from fast_transformers import accelerate, quantize
from fast_transformers._accelerate.counterpart import decoding
from fast_transformers._replay import passes

GENERATING = [*DECODERS, *ENCODER_DECODERS]
NEW = {"max_new_tokens": 9, "min_new_tokens": 9}
WAYS = {
    "greedy": {},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampled": {"do_sample": True, "top_k": 20, "repetition_penalty": 1.3},
    "sampled beams": {"do_sample": True, "num_beams": 2, "no_repeat_ngram_size": 2},
}


def pair(family, seed=1, rows=slice(None), **changes):
    """An untouched model, its accelerated copy, and the keywords of three padded prompts."""
    model, inputs = draw(family, seed, "left" if family in DECODERS else None, **changes)
    ours = copy.deepcopy(model)
    accelerate(ours)
    return model, ours, {x: y[rows] for x, y in inputs.items() if not x.startswith("decoder")}


@contextmanager
def decoded(*models, every=True):
    """Fails unless each call of these models' heads, or with every=False none, followed ours."""
    heads, steps, run = [], [], decoding._Decoder.run

    def counted(*args):
        steps.append(run(*args))
        return steps[-1]

    hooks = [
        x.get_output_embeddings().register_forward_hook(lambda *_: heads.append(1)) for x in models
    ]
    with patch.object(decoding._Decoder, "run", counted), torch.no_grad():
        yield
    for hook in hooks:
        hook.remove()
    assert heads and len(steps) == len(heads) * every


def generate(model, inputs, **options):
    torch.manual_seed(3)
    options = NEW | {"return_dict_in_generate": True, "output_logits": True} | options
    return model.generate(**inputs, **options)


def close(ours, theirs):
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def contents(cache):
    if isinstance(cache, EncoderDecoderCache):
        return contents(cache.self_attention_cache) + contents(cache.cross_attention_cache)
    return [(x.get_seq_length(), x.keys, x.values) for x in cache.layers if x.get_seq_length()]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", GENERATING)
def test_generate_gives_the_same_tokens(family, way):
    model, ours, inputs = pair(family, list(WAYS).index(way))
    expected = generate(model, inputs, **WAYS[way])
    with decoded(ours):
        found = generate(ours, inputs, **WAYS[way])
    assert torch.equal(found.sequences, expected.sequences)
    close(found.logits, expected.logits)
    assert type(found.cache) is type(expected.cache)


@pytest.mark.parametrize("family", GENERATING)
def test_a_returned_cache_holds_the_same_after_beams(family):
    model, ours, inputs = pair(family, 2, slice(1))
    with decoded(ours):
        found = generate(ours, inputs, num_beams=3)
    close(contents(found.cache), contents(generate(model, inputs, num_beams=3).cache))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("helper", ["lookup", "assistant"])
@pytest.mark.parametrize("family", GENERATING)
def test_drafted_tokens_give_the_same(family, helper):
    model, ours, inputs = pair(family, 3, slice(1))
    options, models = {"prompt_lookup_num_tokens": 4}, [ours]
    if helper == "assistant":  # It agrees in part.
        assistant = copy.deepcopy(model)
        for x in assistant.parameters():
            x.data += 0.01 * torch.randn_like(x)
        assistant.generation_config.assistant_confidence_threshold = 0
        assistant.generation_config.num_assistant_tokens = 4
        options = {"assistant_model": assistant}
    options |= {"max_new_tokens": 24, "min_new_tokens": 0, "suppress_tokens": [2]}
    expected = generate(model, inputs, **options)
    if helper == "assistant":
        accelerate(assistant)
        models.append(assistant)
    with decoded(*models):
        found = generate(ours, inputs, **options)
    assert torch.equal(found.sequences, expected.sequences)
    close(contents(found.cache), contents(expected.cache))


def test_a_streamer_gets_each_token():
    class Streamer(list):
        put, end = list.append, lambda _: None

    model, ours, inputs = pair("llama", rows=slice(1))
    found, expected = Streamer(), Streamer()
    with decoded(ours):
        generate(ours, inputs, streamer=found)
    generate(model, inputs, streamer=expected)
    assert_close(list(found), list(expected))


def test_whisper_gives_the_same_timestamps():
    model, ours, inputs = pair("whisper", suppress_tokens=None)
    for x in model, ours:
        x.generation_config.update(no_timestamps_token_id=50, allow_custom_entries=True)
        x.generation_config.alignment_heads = [[0, 1]]
        x.generation_config._from_model_config = False
    options = {"return_timestamps": True, "max_new_tokens": 12, "num_beams": 2}
    with decoded(ours):
        found = ours.generate(**inputs, **options)
    assert torch.equal(found, model.generate(**inputs, **options))
    found, expected = (
        x.generate(**inputs, **options, return_token_timestamps=True) for x in (ours, model)
    )
    assert_close(found["token_timestamps"], expected["token_timestamps"])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("family", GENERATING)
def test_a_step_is_one_native_call_for_any_lengths(family, int8):
    model, inputs = draw(family, 1, "left")
    (quantize if int8 else accelerate)(model)
    inputs = {x: y for x, y in inputs.items() if not x.startswith("decoder")}
    generate(model, inputs, num_beams=2)
    shorter = {x: y if family == "whisper" else y[:, 2:] for x, y in inputs.items()}
    steps, run = [], decoding._Decoder.run

    def watched(*args):
        steps.append([])
        with spying(lambda kernel, _: steps[-1].append(kernel)):
            return run(*args)

    with patch.object(decoding._Decoder, "run", watched), counted_recordings() as recordings:
        generate(model, shorter, num_beams=12, max_new_tokens=66, min_new_tokens=66)
    assert steps[0][-1] == "replay" and steps[1:] == 65 * [["replay"]]
    assert not recordings.called


def counted_recordings():
    return patch.object(passes, "_record", side_effect=passes._record)


@torch.no_grad()
def test_one_recording_serves_any_count_of_tokens(threads):
    threads(2)
    model, ours, call = caller("qwen2")
    expected, cache = call(model, None, (0, 40)).logits, call(ours, None, (0, 2)).cache
    with counted_recordings() as recordings, decoded(ours):
        for span in pairwise([2, 5, 13, 15, 40]):
            close(call(ours, cache, span).logits, expected[:, slice(*span)])
    assert not recordings.called


@pytest.mark.parametrize("build", BUILDS)
def test_each_instruction_set_decodes_many_beams_in_one_call(build):
    model, ours, inputs = pair("t5")
    kernels = []
    with running_on(build), decoded(ours):
        generate(ours, inputs, num_beams=2)
        with spying(lambda kernel, _: kernels.append(kernel)):
            found = generate(ours, inputs, num_beams=12)
    assert kernels.count("replay") >= 9 and "stored_softmax" not in kernels
    assert torch.equal(found.sequences, generate(model, inputs, num_beams=12).sequences)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", ["int8", torch.bfloat16])
@pytest.mark.parametrize("family", GENERATING)
def test_steps_equal_a_whole_pass_in_fewer_bits(family, dtype):
    model, inputs = draw(family, 2)
    inputs = {x: y[:1] for x, y in inputs.items() if not x.startswith("decoder")}
    if dtype == "int8":
        quantize(model)
    else:
        for x in model.parameters():  # Rotary frequencies stay, as when a model is loaded.
            x.data = x.data.to(dtype)
        accelerate(model)
        inputs = {x: y.to(dtype) if y.is_floating_point() else y for x, y in inputs.items()}
    with decoded(model):
        found = generate(model, inputs)
    tokens = found.sequences[:, :-1]
    inputs = {"input_ids": tokens} if family in DECODERS else inputs | {"decoder_input_ids": tokens}
    with torch.no_grad():
        expected = model(**inputs, use_cache=False).logits[0, -9:].float()
    assert (torch.cat(found.logits) - expected).norm() < 0.03 * expected.norm()


def test_beams_share_the_memory_and_reordering_copies_nothing():
    _, ours, inputs = pair("t5")
    with decoded(ours):
        cache = generate(ours, inputs, num_beams=4).cache

    def states():
        return [
            x.layers[0]._place[0] for x in (cache.self_attention_cache, cache.cross_attention_cache)
        ]

    own, memory = states()
    assert len(own.buffer) == 12 and len(memory.buffer) == 3
    assert memory.nbytes == memory.buffer.nbytes
    cache.reorder_cache(torch.arange(12).view(3, 4).flip(1).flatten())
    assert states()[0].buffer is own.buffer and states()[1] is memory


def test_a_window_forgets_a_long_prompt():
    model, ours, _ = pair("mistral", sliding_window=4, max_position_embeddings=999)
    inputs = {"input_ids": torch.randint(3, VOCABULARY, (1, 400))}
    with decoded(ours):
        found = generate(ours, inputs, max_new_tokens=80, min_new_tokens=80)
    stored = found.cache.layers[0]._place[0]
    assert stored.nbytes <= 64 * stored.buffer[:, 0].nbytes
    assert torch.equal(
        found.sequences, generate(model, inputs, max_new_tokens=80, min_new_tokens=80).sequences
    )


def own(cache):
    return getattr(cache, "self_attention_cache", cache)


def read(cache):
    own(cache).layers[-1].keys.sum()


def edit(cache):
    own(cache).layers[0].values.mul_(0.5)
    own(cache).layers[-1].keys = 2 * own(cache).layers[-1].keys


def crop(cache):
    cache.activate_past_recording()
    cache.crop(0)


def repeat_and_select(cache):
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([7, 0, 3, 4]))


CHANGES = {
    "read": read,
    "edit": edit,
    "crop": crop,
    "within texts": lambda cache: cache.reorder_cache(torch.tensor([1, 1, 3, 2])),
    "across texts": lambda cache: cache.reorder_cache(torch.tensor([3, 0, 0, 1])),
    "one layer": lambda cache: own(cache).layers[0].reorder_cache(torch.tensor([1, 0, 3, 3])),
    "repeat and select": repeat_and_select,
    "copy": copy.deepcopy,
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
    "reset": lambda cache: cache.reset(),
}


def caller(family):
    """Two models, and what calls either on some tokens of four beams, of two texts."""
    model, ours, inputs = pair(family, 2, [0, 0, 1, 1])
    tokens = torch.randint(3, VOCABULARY, (4, 40))

    def call(model, cache, span, **options):
        name = "input_ids" if family in DECODERS else "decoder_input_ids"
        given = ({} if family in DECODERS else inputs) | {name: tokens[:, slice(*span)]}
        return model(**given, cache=cache, use_cache=True, **options)

    return model, ours, call


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "t5"])
@torch.no_grad()
def test_a_cache_takes_whatever_its_user_does(family):
    model, ours, call = caller(family)
    caches = [call(x, None, (0, 7)).cache for x in (ours, model)]
    order = [*CHANGES, *(list(CHANGES)[i] for i in torch.randint(len(CHANGES), (20,)))]
    for i, name in enumerate(order):
        caches = [CHANGES[name](cache) or cache for cache in caches]
        span = i, i + 1 + i % 3
        with decoded(ours):
            found = call(ours, caches[0], span)
        close(found.logits, call(model, caches[1], span).logits)
        assert found.cache is caches[0]
        if name == "crop":
            for cache in caches:
                cache.crop(-1)
    close(*map(contents, caches))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "bart"])
@torch.no_grad()
def test_a_cache_goes_between_our_calls_and_those_of_transformers(family):
    model, ours, call = caller(family)
    cache = DynamicCache()
    cache = cache if family in DECODERS else EncoderDecoderCache(cache, DynamicCache())
    expected = call(model, None, (0, 20)).logits
    for start in range(0, 20, 2):
        span, way = (start, start + 2), start // 2 % 5
        if way in (0, 2):
            with decoded(ours):
                found = call(ours, cache, span)
        elif way == 1:
            with decoded(ours, every=False):
                found = call(ours, cache, span, output_hidden_states=True)
        else:
            with torch.inference_mode(way == 3):
                found = call(ours if way == 3 else model, cache, span)
        close(found.logits, expected[:, start : start + 2])


@torch.no_grad()
def test_what_was_read_or_copied_stays_and_a_pickle_is_plain():
    model, inputs = draw("llama", 0)
    handle, tokens = accelerate(model), inputs["input_ids"]
    with decoded(model):
        cache = model(tokens[:, :6]).cache
    keys, stored = cache.layers[0].keys, pickle.dumps(cache)
    before = keys.clone()
    cache.crop(-3)
    with decoded(model):
        model(tokens[:, 7:10], cache=cache)
    assert torch.equal(keys, before) and b"fast_transformers" not in stored
    handle.remove()
    expected = model(torch.cat([tokens[:, :3], tokens[:, 7:]], 1)).logits[:, -1:]
    close(model(tokens[:, 10:], cache=cache).logits, expected)
    assert {type(x) for x in cache.layers} == {DynamicLayer}


class Halving(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys, values / 2, *args, **kwargs)


@pytest.mark.parametrize("make", [Halving, lambda config: StaticCache(config, max_cache_len=30)])
def test_other_caches_are_left_to_transformers(make):
    model, ours, inputs = pair("llama")
    with decoded(ours, every=False):
        found = generate(ours, inputs, cache=make(config=ours.config))
    close(found.logits, generate(model, inputs, cache=make(config=model.config)).logits)


def test_gradients_reach_through_a_cache():
    model, ours, call = caller("llama")
    for x in model, ours:
        call(x, call(x, None, (0, 5)).cache, (5, 6)).logits.square().mean().backward()
    close(*([w.grad for w in x.parameters()] for x in (ours, model)))


def test_a_bad_call_leaves_the_cache_as_it_was():
    model, ours, call = caller("gpt2")
    with torch.no_grad():
        cache = call(ours, None, (0, 5)).cache
        with pytest.raises(IndexError):
            ours(torch.full((4, 1), VOCABULARY), cache=cache)
        with pytest.raises(IndexError):
            cache.reorder_cache(torch.tensor([0, 1, 2, 4]))
    with decoded(ours):
        found = call(ours, cache, (5, 6)).logits
    close(found, call(model, None, (0, 6)).logits[:, 5:])


@pytest.mark.parametrize("family", ["qwen3", "t5"])
def test_threads_share_a_model(family):
    model, ours, inputs = pair(family)
    requests = [({x: y[:, i:] for x, y in inputs.items()}, 1 + i % 2) for i in range(4)] * 2

    def run(model, request):
        return model.generate(**request[0], **NEW, num_beams=request[1])

    with decoded(ours), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda request: run(ours, request), requests))
    assert_close(found, [run(model, request) for request in requests])


def replace_memory(layer):
    layer.weight.data = layer.weight.data * 3


MODEL_CHANGES = {
    "in place": lambda layer: layer.weight.mul_(3),
    "other memory": replace_memory,
    "other weight": lambda layer: setattr(layer, "weight", torch.nn.Parameter(-layer.weight)),
    "hook": lambda layer: layer.register_forward_hook(lambda *args: -args[2]),
}


@pytest.mark.parametrize("name", MODEL_CHANGES)
@torch.no_grad()
def test_a_step_follows_a_change_to_the_model(name):
    model, ours, call = caller("llama")
    found = []
    for x in ours, model:
        cache = call(x, call(x, None, (0, 5)).cache, (5, 6)).cache
        MODEL_CHANGES[name](x.model.layers[0].self_attn.v_proj)
        with decoded(ours, every=name != "hook") if x is ours else nullcontext():
            found.append(call(x, cache, (6, 7)).logits)
    close(*found)


@torch.no_grad()
def test_a_patch_of_a_class_that_only_our_layers_have_does_not_run(monkeypatch):
    model, ours, call = caller("llama")
    cache = call(ours, None, (0, 5)).cache
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, x: 2 * x)
    with decoded(ours, every=False):
        found = call(ours, cache, (5, 6)).logits
    close(found, call(model, None, (0, 6)).logits[:, 5:])
