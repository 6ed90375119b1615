"""The repetition penalty and min-p, beside transformers' own."""

import pytest
import torch
import transformers
from models.helpers import PROMPTS, VOCABULARY, small_model
from models.test_pretrained import published
from torch import nn
from torch.testing import assert_close

from fast_transformers.models import LanguageModel, PromptCache, _readers
from fast_transformers.models._sampling import Chooser, Sampler


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "penalty", "min_p"),
    [
        (1.0, 99, 1.0, 1.0, 0.3),
        (3.0, 99, 1.0, 0.5, 0.3),
        (2.0, 99, 0.7, 1.7, 0.4),  # With min-p first, top-p would keep fewer.
        (2.0, 99, 0.5, 1.7, 0.01),
        (2.0, 6, 0.9, 3.0, 0.5),
        (0.7, 99, 0.95, 1.3, 0.0),
        (1.0, 99, 0.9, 1.0, 1.0),
    ],
)
def test_the_distribution_is_that_of_transformers(
    temperature, top_k, top_p, penalty, min_p, dtype, backend
):
    logits, text = torch.linspace(-3, 3, 16)[None].to(dtype), torch.tensor([15, 2, 15, 12, 6])
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    expected, count = processors(text[None], logits.float()).softmax(1)[0], 500
    choose = Chooser(Sampler(temperature, top_k, top_p, None, penalty, min_p), [text] * count)
    evenly = (torch.arange(count) + 0.5) / count
    found = choose(logits.expand(count, -1), evenly).bincount(minlength=16) / count
    assert_close(found, expected, atol=1 / count, rtol=0)
    assert not found[expected == 0].any()


@pytest.mark.parametrize("penalty", [0.8, 1.5])
@pytest.mark.parametrize("way", ["stepped", "cached", "reread", "changed"])
def test_a_penalised_text_is_that_of_transformers(tmp_path, way, penalty):
    theirs, ours = published(tmp_path, eos_token_id=None), LanguageModel.from_pretrained(tmp_path)
    options = {"max_new_tokens": 12, "repetition_penalty": penalty}
    expected = [theirs.generate(torch.tensor([x]), **options)[0, -12:].tolist() for x in PROMPTS]
    assert expected != ours.generate(PROMPTS, 12)
    cache = PromptCache() if way == "cached" else None
    if way == "reread":
        ours.register_forward_hook(lambda *_: None)
    assert ours.generate(PROMPTS, **options, cache=cache) == expected
    steps = []
    for step in ours.stream(PROMPTS, **options, cache=cache):
        steps.append(step)
        if way == "changed" and len(steps) == 5:  # The texts are read again, with their history.
            ours.head.weight.detach().add_(0)
    assert list(map(list, zip(*steps, strict=True))) == expected


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3}, {"min_p": 0.1}], ids=str)
def test_steps_are_replayed_with_either_and_equal_plain_ones(options, monkeypatch):
    model, runs, step = small_model(rotary=True), [], _readers._step
    monkeypatch.setattr(_readers, "_step", lambda *x: runs.append(x[1]) or step(*x))

    def text():
        return model.generate(PROMPTS, 12, 1, generator=torch.Generator().manual_seed(0), **options)

    replayed = text()
    assert len(runs) <= 2 and all((sampler is None) == bool(options) for sampler in runs)
    monkeypatch.setattr(_readers, "replayed", lambda *_: None)
    assert text() == replayed


def test_a_prompt_may_hold_tokens_that_the_head_lacks():
    model = small_model()
    model.embedding = nn.Embedding(VOCABULARY + 5, 16)
    (new,) = model.generate([[VOCABULARY + 4]], 9, repetition_penalty=1e9)
    assert len(set(new)) == 9


@pytest.mark.parametrize("options", [{"repetition_penalty": 2}, {"min_p": 0.5}], ids=str)
def test_nan_is_still_no_token(options):
    model = small_model()
    model.head.weight.data[7] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        model.generate(PROMPTS, 2, 1, **options)
