"""An option that is edited in place counts as much as one that is assigned."""

from collections import UserDict
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from models.helpers import greedy, small_model
from torch.testing import assert_close

from fast_transformers.attention import InnerAttention
from fast_transformers.models import PromptCache
from fast_transformers.utils import to_recurrent

PROMPT = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9]


@dataclass
class Settings:
    gains: list = field(default_factory=lambda: [1.0])


class Scaled(InnerAttention):
    def __init__(self, held, read):
        super().__init__()
        self.held, self.read = held, read

    def attend(self, q, k, v, context):
        return context.softmax_attention(q, k, v * self.read(self.held))


def scaling(kind=dict, factor=float):
    def prepare(layer):
        layer.rotary_scaling = kind(rope_type="linear", factor=factor(1.0))
        if factor is torch.tensor:
            return lambda: layer.rotary_scaling["factor"].fill_(8)
        return lambda: layer.rotary_scaling.update(factor=8.0)

    return prepare


def tensor_option(name, size):
    def prepare(layer):
        setattr(layer.inner_attention, name, torch.full([size], 0.1))
        return lambda: getattr(layer.inner_attention, name).fill_(3)

    return prepare


def own_type(make, read, edit):
    def prepare(layer):
        layer.inner_attention = Scaled(held := make(), read)
        return lambda: edit(held)

    return prepare


EDITS = {
    "rotary_scaling": scaling(),
    "another mapping": scaling(UserDict),
    "a tensor as the factor": scaling(factor=torch.tensor),
    "alibi": tensor_option("alibi", 2),
    "softmax_temp": tensor_option("softmax_temp", 1),
    "list": own_type(lambda: [1.0], sum, lambda x: x.append(-4.0)),
    "set": own_type(lambda: {1.0}, sum, lambda x: x.add(-4.0)),
    "nested": own_type(lambda: ({0: [1.0]},), lambda x: sum(x[0][0]), lambda x: x[0][0].append(-4)),
    "tensor in a list": own_type(lambda: [torch.ones(())], sum, lambda x: x[0].fill_(-3)),
    "dataclass": own_type(Settings, lambda x: sum(x.gains), lambda x: x.gains.append(-4.0)),
    "namespace": own_type(
        lambda: SimpleNamespace(a=1), lambda x: x.a, lambda x: vars(x).update(a=-3)
    ),
}


@pytest.fixture(params=EDITS)
def model_and_edit(request):
    """The edit is in the first layer, so that it outdates the state of the second."""
    model = small_model("full", rotary=True, norm_first=True)
    for weight in model.encoder.parameters():
        weight.data *= 4 if weight.dim() == 2 else 1
    return model, EDITS[request.param](model.encoder.layers[0].attention)


@pytest.mark.parametrize("cached", [False, True])
def test_generate_notices(model_and_edit, cached):
    (model, edit), cache = model_and_edit, PromptCache() if cached else None
    before = model.generate([PROMPT], 8, cache=cache)
    assert model._decoding().twin is not None
    edit()
    assert before != model.generate([PROMPT], 8, cache=cache) == [greedy(model, PROMPT, 8)]


def test_a_stream_notices(model_and_edit):
    model, edit = model_and_edit
    stream = model.stream([PROMPT], 12)
    start = [next(stream)[0] for _ in range(4)]
    edit()
    assert [x for (x,) in stream] == greedy(model, PROMPT + start, 8)


@torch.no_grad()
def test_a_twins_steps_notice(model_and_edit):
    (model, edit), x = model_and_edit, torch.randn(2, 9, 16)
    twin = to_recurrent(model.encoder)
    state = twin.prefill(x[:, :8])[1]
    before = [twin(x[:, 8], state)[0] for _ in range(2)][-1]
    edit()
    with torch.enable_grad():  # Nothing is replayed.
        expected = twin(x[:, 8], state)[0]
    assert not torch.allclose(expected, before, atol=1e-3)
    assert_close(twin(x[:, 8], state)[0], expected, atol=1e-4, rtol=1e-4)


def test_a_model_that_was_not_edited_keeps_its_decoder(model_and_edit):
    model, _ = model_and_edit
    model.history = []
    decoder = model._decoding()
    model.history += model.generate([PROMPT], 3)
    assert model._decoding() is decoder
