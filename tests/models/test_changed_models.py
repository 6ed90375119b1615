"""Whatever is done to a model, `generate` gives what a loop over its forward gives."""

import copy
import pickle
import random
from types import MethodType

import pytest
import torch
from models.helpers import VOCABULARY, encoder, greedy, small_model
from torch import nn

from fast_transformers.attention import FullAttention, InnerAttention, LinearAttention
from fast_transformers.models import LanguageModel, _readers
from fast_transformers.transformers import TransformerEncoderLayer

WIDTH = 16
PROMPTS = [[3, 1, 4, 1, 5], [9, 2]]


def by_position(x):
    return x + torch.arange(x.shape[1])[:, None].mul(torch.arange(x.shape[-1])).sin()


class Positioned(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.dropout = inner, nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(by_position(self.inner(x)))


class Shifted(LanguageModel):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs).roll(1, -1)


class Doubled(TransformerEncoderLayer):
    def forward(self, x, **masks):
        return super().forward(by_position(x), **masks)


def hook(find):
    return lambda model: find(model).register_forward_hook(lambda _, x, y: by_position(y))


def wrap(find, name):
    return lambda model: setattr(find(model), name, Positioned(getattr(find(model), name)))


def layer(model):
    return model.encoder.layers[0]


def swap(kind, **options):
    def change(model):
        other = encoder(kind, **options).layers[0].attention.inner_attention
        layer(model).attention.inner_attention = other

    return change


def grow(model):
    model.embedding, model.head = nn.Embedding(70, WIDTH), nn.Linear(WIDTH, 70)


def patch(model):
    norm = layer(model).norm2
    norm.forward = MethodType(lambda self, x: by_position(type(self).forward(self, x)), norm)


KEEP_THE_STEP = {
    "weights": lambda model: layer(model).norm1.weight.data.normal_(),
    "option": lambda model: setattr(layer(model), "norm_first", True),
    "vocabulary": grow,
    "type": swap("delta"),
    "head": lambda model: setattr(model, "head", nn.Sequential(nn.Dropout(), model.head)),
    "parametrized": lambda model: nn.utils.parametrizations.weight_norm(model.encoder.norm),
    "training": lambda model: model.train(),
}
CHANGES = KEEP_THE_STEP | {
    "hook on the model": hook(lambda model: model),
    "hook on the stack": hook(lambda model: model.encoder),
    "hook on a layer": hook(layer),
    "hook on an attention": hook(lambda model: layer(model).attention),
    "hook on a Linear": hook(lambda model: layer(model).linear2),
    "pre-hook": lambda model: layer(model).linear1.register_forward_pre_hook(
        lambda _, x: by_position(x[0])
    ),
    "embedding": wrap(lambda model: model, "embedding"),
    "adapter": wrap(lambda model: layer(model).attention, "value_projection"),
    "activation": lambda model: setattr(layer(model), "activation", by_position),
    "subclass": lambda model: setattr(model, "__class__", Shifted),
    "subclassed layer": lambda model: setattr(layer(model), "__class__", Doubled),
    "type without a step": swap("exact-topk", topk=3),
    "patch": patch,
}


def assert_generates_as_forward(model):
    found = model.generate(PROMPTS, 6)
    assert found == [greedy(copy.deepcopy(model).eval(), prompt, 6) for prompt in PROMPTS]


@pytest.mark.parametrize("name", CHANGES)
def test_each_change_counts_and_only_some_cost_the_step(name):
    model = small_model("full", rotary=True)
    model.generate(PROMPTS, 2)
    CHANGES[name](model)
    assert_generates_as_forward(model)
    assert (model._decoding().twin is not None) == (name in KEEP_THE_STEP)


@pytest.mark.parametrize("seed", range(24))
def test_drawn_changes(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model = small_model(draw.choice(["full", "local", "causal-linear", "retention"]), rotary=True)
    for name in draw.sample(list(CHANGES), 3):
        CHANGES[name](model)
        model = draw.choice([copy.deepcopy, copy.copy, lambda x: x])(model)
        assert_generates_as_forward(model)


def test_a_stream_follows_a_change_between_two_tokens():
    for change in CHANGES["hook on a layer"], lambda x: layer(x).linear2.weight.detach().normal_():
        model = small_model("full", rotary=True)
        stream = model.stream(PROMPTS[:1], 8)
        start = [next(stream)[0] for _ in range(3)]
        change(model)
        assert [x for (x,) in stream] == greedy(model, PROMPTS[0] + start, 5)


class Peeking(InnerAttention):
    def forward(self, q, k, v, *masks):
        return FullAttention().eval()(q, k, v)


@pytest.mark.parametrize("leaky", [Peeking(), LinearAttention(4)])
def test_an_attention_that_sees_the_future_is_refused_whenever_it_comes(leaky):
    model = small_model("full")
    model.generate(PROMPTS, 2)
    layer(model).attention.inner_attention = leaky
    with pytest.raises(ValueError, match="later tokens reach earlier ones"):
        model.generate(PROMPTS, 2)


@pytest.mark.parametrize("steps", [True, False])
def test_no_other_thread_could_see_a_flag_change(steps, monkeypatch):
    model, seen, draw = small_model("full").train(), [], _readers.project
    look = lambda *_: seen.append(all(x.training for x in model.modules()))  # noqa: E731
    if steps:
        monkeypatch.setattr(_readers, "project", lambda *x: look() or draw(*x))
    else:
        model.head.register_forward_hook(look)
    assert pickle.dumps(model.generate(PROMPTS, 3)) == pickle.dumps(model.generate(PROMPTS, 3))
    assert seen and all(seen)


def test_a_patch_that_would_keep_its_dropout_is_refused():
    model = small_model("full").train()
    stock = layer(model).forward
    layer(model).dropout.p, layer(model).forward = 0.5, lambda *x, **masks: stock(*x, **masks)
    with pytest.raises(ValueError, match=r"Call model\.eval"):
        model.generate(PROMPTS, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_default_dtype_changes_no_draw(dtype):
    model = small_model("full", rotary=True)

    def draw():
        seeded = torch.Generator().manual_seed(0)
        return model.generate([[VOCABULARY - 1]], 32, 1.0, top_p=0.99, generator=seeded)

    expected = draw()
    torch.set_default_dtype(dtype)
    try:
        assert draw() == expected
    finally:
        torch.set_default_dtype(torch.float32)
