"""A prompt cache starts afresh after any change to the model, and only then."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from models.helpers import PROMPTS, greedy, small_model
from torch import nn

from fast_transformers import quantize, swap_attention
from fast_transformers.attention import InnerAttention
from fast_transformers.models import PromptCache, _readers
from fast_transformers.models._fingerprint import are_equal, fingerprint


class Tuned(InnerAttention):
    """It keeps options wherever a user might."""

    def __init__(self):
        super().__init__()
        self.register_buffer("buffer", torch.ones(()), persistent=False)
        self.tensor, self.array = torch.ones(()), np.ones(1)
        self.table = {"numbers": [1.0], "tensors": (torch.ones(()),)}
        self.config = SimpleNamespace(gain=1.0)

    def attend(self, q, k, v, context):
        gain = self.buffer * self.tensor * self.table["tensors"][0] * self.table["numbers"][0]
        return context.softmax_attention(q, k, v * gain * self.array.item() * self.config.gain)


def first(model):
    return model.encoder.layers[0].attention


def tuned(model):
    return model.encoder.layers[1].attention.inner_attention


CHANGES = {
    "signs": lambda m: first(m).value_projection.weight.data[:, 1::2].neg_(),
    "other memory": lambda m: setattr(m.embedding.weight, "data", -m.embedding.weight.data),
    "through numpy": lambda m: m.embedding.weight.detach().numpy().sort(0),
    "a buffer": lambda m: tuned(m).buffer.data.neg_(),
    "a plain tensor": lambda m: tuned(m).tensor.data.neg_(),
    "a tensor in a table": lambda m: tuned(m).table["tensors"][0].neg_(),
    "a number in a table": lambda m: tuned(m).table["numbers"].insert(0, -1.0),
    "an array": lambda m: tuned(m).array.fill(-1),
    "a config": lambda m: setattr(tuned(m).config, "gain", -1.0),
    "an option": lambda m: setattr(first(m), "rotary_base", 3.0),
    "the scaling": lambda m: first(m).rotary_scaling.update(factor=8.0),
    "a swap": lambda m: swap_attention(m, "local", [0], local_context=2),
    "a hook": lambda m: first(m).register_forward_hook(lambda *x: -x[2]),
    "a dtype": nn.Module.double,
    "int8": quantize,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_has_the_prompt_read_again(change, monkeypatch):
    model = small_model("full", rotary=True, rotary_scaling={"rope_type": "linear", "factor": 1.0})
    model.encoder.layers[1].attention.inner_attention = Tuned().eval()
    cache, pieces, pairwise = PromptCache(), [], _readers.pairwise
    model.generate(PROMPTS[:1], 3, cache=cache)
    monkeypatch.setattr(_readers, "pairwise", lambda x: pieces.append(x) or pairwise(x))
    model.generate(PROMPTS[:1], 3, cache=cache)
    assert pieces == [[9]]
    CHANGES[change](model)
    assert model.generate(PROMPTS[:1], 6, cache=cache) == [greedy(model, PROMPTS[0], 6)]
    model.generate(PROMPTS[:1], 1, cache=cache)  # The changed model's text is kept in its turn.
    assert pieces[1:] == ([] if change == "a hook" else [[0, 9], [9]])


def swap_corners(x):
    """Every row and column of 4 KiB keeps its sum."""
    bits = x.view(-1).view(torch.int16).view(-1, 2048)
    bits[[0, 9], [0, 64]] += 1
    bits[[0, 9], [64, 0]] -= 1


EDITS = {
    "negated": torch.Tensor.neg_,
    "odd columns negated": lambda x: x[:, 1::2].neg_(),
    "two entries negated": lambda x: x[5, 1:4:2].neg_(),
    "doubled": lambda x: x.mul_(2),
    "two rows swapped": lambda x: x[:2].copy_(x[:2].flip(0)),
    "two entries swapped": lambda x: x[7, 2:4].copy_(x[7, 2:4].flip(0)),
    "rolled": lambda x: x.copy_(x.roll(8, 0)),
    "corners": swap_corners,
    "the least bit": lambda x: x.view(torch.uint8)[-1, :1].bitwise_xor_(1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_no_edit_of_a_large_weight_keeps_its_fingerprint(dtype):
    layer = nn.Linear(512, 1104, dtype=dtype)
    for name, edit in EDITS.items():
        before = fingerprint(layer)
        assert are_equal(fingerprint(layer), before)
        edit(layer.weight.data)
        assert not are_equal(fingerprint(layer), before), name


def test_tensors_of_any_layout():
    layer = nn.Linear(3, 3)
    layer.odd = torch.zeros(9001, dtype=torch.int8)[1:]
    layer.empty, layer.strided = torch.zeros(0, 4), torch.full((40, 90), torch.nan).T
    layer.cycle = [vars(layer)]
    before = fingerprint(layer)
    assert are_equal(fingerprint(layer), before)
    layer.odd[-1] = 1
    assert not are_equal(fingerprint(layer), before)
    layer.sparse = torch.eye(2).to_sparse()
    assert not are_equal(fingerprint(layer), fingerprint(layer))
