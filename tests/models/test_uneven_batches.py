"""A batch costs what its real tokens cost, and gives each text the tokens that it has alone."""

import pytest
import torch
from models.helpers import VOCABULARY, greedy, small_model

from fast_transformers.models import PromptCache, _readers

LENGTHS = [5, 150, 1, 70, 9, 140]
PROMPTS = [[(7 * i * i + n) % VOCABULARY for i in range(n)] for n in LENGTHS]
STACKS = {
    "full": {"alibi": True},
    "block-sparse": {"block_size": 4, "n_blocks": 4},
    "local": {"global_tokens": 2},
    "causal-linear": {},
    "mamba2": {},
    "gated-deltanet full": {},
}


def model_of(names):
    types = names.split()
    return small_model(types if types[1:] else names, rotary=True, **STACKS[names])


def until(tokens, stops):
    return tokens[: next((i + 1 for i, x in enumerate(tokens) if x in stops), None)]


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("names", STACKS)
def test_each_text_has_its_own_tokens_while_others_stop(names, cached):
    model, cache = model_of(names), PromptCache() if cached else None
    alone = [greedy(model, x, 7) for x in PROMPTS]
    stops = [alone[1][2], alone[0][0]]
    expected = [until(x, stops) for x in alone]
    assert model.generate(PROMPTS, 7, stop_tokens=stops, cache=cache) == expected
    later = [x + y + [3] for x, y in zip(PROMPTS, expected, strict=True)]
    assert model.generate(later, 2, cache=cache) == [greedy(model, x, 2) for x in later]


@pytest.mark.parametrize("names", ["full", "block-sparse", "local"])
def test_an_int8_cache_too(names):
    model = model_of(names)
    alone = [model.generate([x], 5, cache_dtype=torch.int8)[0] for x in PROMPTS]
    for cache in None, PromptCache():
        assert model.generate(PROMPTS, 5, cache_dtype=torch.int8, cache=cache) == alone


@pytest.mark.parametrize("penalty", [None, 1.5])
@pytest.mark.parametrize("how", ["steps", "cache", "forward"])
def test_a_text_that_stops_changes_no_other_draw(how, penalty):
    model, options = model_of("full"), {"repetition_penalty": penalty}
    prompts = PROMPTS + 3 * [x[:4] for x in PROMPTS]

    def drawn(**more):
        generator = torch.Generator().manual_seed(0)
        return model.generate(prompts, 8, 1.0, generator=generator, **options, **more)

    whole, stops = drawn(), range(6)
    if how == "forward":
        model.register_forward_hook(lambda *_: None)
    found = drawn(stop_tokens=stops, cache=PromptCache() if how == "cache" else None)
    assert found == [until(x, stops) for x in whole] and len(set(map(len, found))) > 3


@pytest.mark.parametrize("cached", [False, True])
def test_no_padding_is_read_or_kept_and_no_stopped_text_steps(cached, monkeypatch):
    model, cache = model_of("full"), PromptCache() if cached else None
    stop = model.generate(PROMPTS, 2)[1][1]
    read, held, placed, replayed = [], [], _readers._placed, _readers.replayed

    def placing(twin, x, *positions):
        read.append(x.shape[:2].numel() if x.dim() == 3 else 0)
        return placed(twin, x, *positions)

    def replaying(twin, step, tokens, given, options):
        held.append((len(tokens), sum(x[0][0][:, 0, :, 0].numel() for x in given[0])))
        return replayed(twin, step, tokens, given, options)

    monkeypatch.setattr(_readers, "_placed", placing)
    monkeypatch.setattr(_readers, "replayed", replaying)
    found = model.generate(PROMPTS, 6, stop_tokens=[stop], cache=cache)
    assert sum(read) == sum(LENGTHS) and len(found[1]) <= 2 < len(held)
    for step, (rows, keys) in enumerate(held):
        running = [n + step for n, x in zip(LENGTHS, found, strict=True) if len(x) > step + 1]
        assert rows == len(running) and keys <= sum(running) + 32


@pytest.mark.parametrize("cache_dtype", [None, torch.int8])
@pytest.mark.parametrize("names", STACKS)
def test_long_and_short_texts_are_replayed_together(names, cache_dtype, monkeypatch):
    model, runs, step = model_of(names), [], _readers._step
    monkeypatch.setattr(_readers, "_step", lambda *x: runs.append(x[2]) or step(*x))
    model.generate(PROMPTS[:3], 8, cache_dtype=cache_dtype)
    assert runs == [[1, 2]]
