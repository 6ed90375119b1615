import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from models.helpers import PROMPTS, VOCABULARY, encoder, greedy, small_model
from torch import nn

from fast_transformers.models import _decoding, _readers
from fast_transformers.models._sampling import Sampler


@pytest.fixture
def model():
    return small_model(rotary=True)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def test_prompts_of_every_form(backend, model):
    expected = [greedy(model, prompt, 6) for prompt in ([1, 2], [3, 4])]
    array = np.array([[1, 2], [3, 4]], dtype=np.int32)
    for prompts in torch.tensor(array), array, [*torch.tensor(array)], (b"\1\2", (3, 4)):
        assert model.generate(prompts, 6) == expected
    assert model.generate([]) == []
    assert model.generate(PROMPTS, 0) == [[], [], []]


def test_each_prompt_stops_by_itself_and_the_stream_when_all_have(model):
    free = model.generate(PROMPTS, 20)
    stops = {free[0][1], free[1][4], free[2][2]}
    ends = [min(i for i, token in enumerate(row) if token in stops) + 1 for row in free]
    assert len(set(ends)) > 1
    stopped = [row[:end] for row, end in zip(free, ends, strict=True)]
    assert model.generate(PROMPTS, 20, stop_tokens=stops) == stopped
    columns = zip(*model.stream(PROMPTS, 20, stop_tokens=iter(stops)), strict=True)
    assert list(map(list, columns)) == [row + [None] * (max(ends) - len(row)) for row in stopped]


def test_a_generator_decides_the_draws_and_is_their_only_source(model):
    before = torch.get_rng_state()
    a, b, c = (model.generate(PROMPTS, 8, 1.0, generator=seeded(seed)) for seed in (1, 1, 2))
    assert a == b != c
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, None, None, [0.1, 0.4, 0, 0.2, 0.3]),
        (1, 99, 1, [0.1, 0.4, 0, 0.2, 0.3]),
        (0.5, None, None, [1, 16, 0, 4, 9]),
        (1, 2, None, [0, 4, 0, 0, 3]),
        (1, None, 0.69, [0, 4, 0, 0, 3]),
        (1, None, 0.71, [0, 4, 0, 2, 3]),
        (1, 3, 0.75, [0, 4, 0, 0, 3]),  # Of the 0.9 that top-k leaves.
        (0.5, None, 0.5, [0, 1, 0, 0, 0]),
        (1, None, 0, [0, 1, 0, 0, 0]),
        (1e-300, None, None, [0, 1, 0, 0, 0]),
        (1e300, None, None, [1, 1, 0, 1, 1]),
        (0, 3, 0.9, [0, 1, 0, 0, 0]),
    ],
)
def test_the_distribution_of_the_draws(temperature, top_k, top_p, weights, backend):
    logits = torch.tensor([0.1, 0.4, 0, 0.2, 0.3]).log().expand(20_000, 5) + 50
    shares = (
        drawn_by(Sampler(temperature, top_k, top_p, seeded(0)), logits).bincount(minlength=5)
        / 20_000
    )
    expected = torch.tensor(weights) / sum(weights)
    assert torch.equal(shares == 0, expected == 0)
    torch.testing.assert_close(shares, expected, atol=0.015, rtol=0)


def drawn_by(sampler, logits):
    return sampler(logits, sampler.shares(len(logits), logits.device))


def test_each_row_has_its_own_nucleus():
    logits = torch.tensor([[0.97, 0.01, 0.01, 0.01], [0.25] * 4]).log().repeat(200, 1)
    drawn = drawn_by(Sampler(1, None, 0.6, seeded(0)), logits).view(200, 2)
    assert [len(column.unique()) for column in drawn.T] == [1, 3]


def test_modes_neither_matter_nor_leak_from_an_unfinished_stream(model):
    expected = model.generate(PROMPTS, 5)
    model.head = nn.Sequential(nn.Dropout(0.9), model.head)
    model.train().encoder.layers[0].eval()
    modes = [part.training for part in model.modules()]
    first, second = model.stream(PROMPTS, 5), model.stream(PROMPTS[::-1], 5)
    for column in [*zip(*expected, strict=True)][:4]:
        assert tuple(next(first)) == tuple(next(second))[::-1] == column
        assert torch.is_grad_enabled() and [part.training for part in model.modules()] == modes
    model(torch.tensor([PROMPTS[0]])).sum().backward()


def test_a_stream_that_is_unfinished_at_exit_ends_quietly():
    program = """
from fast_transformers.builders import TransformerEncoderBuilder as Builder
from fast_transformers.models import LanguageModel
streams = [LanguageModel(9, Builder.from_kwargs(n_layers=1).get()).stream([[1]]) for _ in "ab"]
steps = [lambda x=x: next(x) for x in streams]  # A cycle keeps them until the very end.
[step() for step in 3 * steps]
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert b"Traceback" not in done.stderr


def test_closing_a_stream_leaves_the_grad_mode_alone(model):
    next(stream := model.stream(PROMPTS))
    with torch.no_grad():
        stream.close()
        assert not torch.is_grad_enabled()


def test_the_twin_is_kept_unseen_and_follows_the_model(model, monkeypatch):
    made, make = [], _decoding.stepping_twin
    monkeypatch.setattr(_decoding, "stepping_twin", lambda *x: made.append(x[0]) or make(*x))
    before = [*model.state_dict()], [*model.modules()], len(pickle.dumps(model))
    first = model.generate(PROMPTS, 5)
    assert ([*model.state_dict()], [*model.modules()], len(pickle.dumps(model))) == before
    other = copy.deepcopy(model)
    assert model.generate(PROMPTS, 5) == first and made == [model]
    model.double().load_state_dict(small_model(rotary=True).state_dict())
    assert model.generate(PROMPTS, 5) == [greedy(model, prompt, 5) for prompt in PROMPTS] != first
    assert other.generate(PROMPTS, 5) == first
    other.encoder = encoder("mamba2").eval()
    assert other.generate(PROMPTS, 5) == [greedy(other, prompt, 5) for prompt in PROMPTS]


def test_the_head_sees_only_the_last_token_and_no_step_is_wasted(model, monkeypatch):
    shapes, project = [], _readers.project
    monkeypatch.setattr(_readers, "project", lambda *x: shapes.append(x[1].shape) or project(*x))
    monkeypatch.setattr(_readers, "replayed", lambda *_: None)
    model.generate(PROMPTS, 3)
    assert shapes == [(3, 16)] * 3


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_is_no_token(model, temperature):
    model.head.weight.data[7] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        model.generate(PROMPTS, 1, temperature)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": [[1], []]}, r"prompts\[1\] is empty"),
        ({"prompts": torch.zeros(1, 0, dtype=torch.long)}, r"prompts\[0\] is empty"),
        ({"prompts": [[1, VOCABULARY]]}, r"prompts\[0\] holds an id outside"),
        ({"prompts": [[2**70]]}, "must be a list of token ids"),
        ({"prompts": [[1.5]]}, "must be a list of integers"),
        ({"prompts": [1, 2]}, r"prompts\[0\] is 1, but must be a list"),
        ({"prompts": torch.tensor([1, 2])}, r"must be \(N, L\)"),
        ({"prompts": "Hello"}, "prompts is a str"),
        ({"prompts": ["Hello"]}, "must be a list of token ids"),
        ({"max_new_tokens": -1}, "max_new_tokens is -1"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"top_k": 0}, "top_k is 0"),
        ({"top_p": 1.5}, "top_p is 1.5"),
        ({"min_p": -0.1}, "min_p is -0.1"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"repetition_penalty": "2"}, "repetition_penalty is '2'"),
        ({"stop_tokens": 2}, "stop_tokens is 2"),
        ({"stop_tokens": [-1]}, "stop_tokens holds an id outside"),
        ({"generator": 7}, "manual_seed"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_step(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small_model("full", n_layers=1).stream(**{"prompts": PROMPTS} | arguments)
