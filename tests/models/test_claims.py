"""A type's promise to mix tokens only through its context is put to a trial."""

from types import MethodType

import pytest
import torch
from models.helpers import PROMPTS, VOCABULARY, encoder, greedy, small_model
from torch import nn

from fast_transformers.attention import CausalLinearAttention, GatedFullAttention, InnerAttention
from fast_transformers.feature_maps import Favor
from fast_transformers.models import LanguageModel

TOKENS = torch.tensor(PROMPTS[:1])


class Adds(InnerAttention):
    always_causal = True

    def __init__(self, extra, gate=1.0):
        super().__init__()
        self.extra, self.gate = extra, nn.Parameter(torch.tensor(gate))

    def attend(self, q, k, v, context):
        return context.softmax_attention(q, k, v) + self.gate * self.extra(v)


def flipped(v):
    return v.flip(1)


def patched():
    inner = CausalLinearAttention(8)
    inner.attend = MethodType(lambda self, q, k, v, context: flipped(v), inner)
    return inner


LEAKS = {
    "flip": lambda: Adds(flipped),
    "faint": lambda: Adds(flipped, 1e-3),
    "behind a shut gate": lambda: Adds(flipped, 0.0),
    "the next token": lambda: Adds(lambda v: v.roll(-1, 1)),
    "a statistic": lambda: Adds(lambda v: v.mean(1, keepdim=True)),
    "far ahead": lambda: Adds(lambda v: v[:, 64:].sum(1, keepdim=True)),
    "wrapped": lambda: GatedFullAttention(16, 16, inner_attention=Adds(flipped)),
    "patched": patched,
}


def with_inner(stack, inner):
    stack.layers[1].attention.inner_attention = inner
    return stack


@pytest.mark.parametrize("leak", LEAKS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_type_that_only_claims_to_be_causal_is_refused(leak, dtype):
    stack = with_inner(encoder("full", n_kv_heads=1), LEAKS[leak]()).to(dtype)
    with pytest.raises(ValueError, match=r"layers\.1 has \w+, which lets later tokens"):
        LanguageModel(VOCABULARY, stack)


@pytest.mark.parametrize("leak", LEAKS)
def test_it_is_refused_when_it_comes_later(leak):
    model = small_model("full")
    model(TOKENS)
    with_inner(model.encoder, LEAKS[leak]())
    for call in model, model.loss, model.generate, model:
        with pytest.raises(ValueError, match="lets later tokens"):
            call(TOKENS)


class Random(InnerAttention):
    always_causal = True

    def __init__(self, seed):
        super().__init__()
        self.features, self.lengths = Favor(8, seed=seed), []

    def attend(self, q, k, v, context):
        self.lengths.append(q.shape[1])
        return context.linear_attention(q, k, v, feature_map=self.features)


@pytest.mark.parametrize("seed", [None, 3])
def test_an_honest_type_passes_and_is_left_as_it_was(seed):
    model = small_model("full")
    with_inner(model.encoder, inner := Random(seed))
    random_state = torch.get_rng_state()
    assert model._decoding().twin is not None
    assert not inner.lengths and not inner.features.omega.any() and inner.training
    assert torch.equal(torch.get_rng_state(), random_state)


TABLE = torch.randn(1, 20, 1, 1)
OUTSIDE_THE_CONTEXT = {
    "sum": lambda v: v.cumsum(1),
    "shift": lambda v: torch.cat([0 * v[:, :1], v[:, :-1]], 1),
    "a short table of positions": lambda v: v * TABLE[:, : v.shape[1]],
}


@pytest.mark.parametrize("extra", OUTSIDE_THE_CONTEXT)
def test_a_causal_type_whose_steps_would_differ_generates_by_its_forward(extra):
    stack = with_inner(encoder("full"), Adds(OUTSIDE_THE_CONTEXT[extra], 5.0))
    model = LanguageModel(VOCABULARY, stack).eval()
    assert model.generate(PROMPTS, 6) == [greedy(model, prompt, 6) for prompt in PROMPTS]
