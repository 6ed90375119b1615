"""A model changes between its pass over the real rows, and the call that needs its padding."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call
from transformers import BertConfig, BertModel

from fast_transformers import accelerate, quantize

pytestmark = pytest.mark.usefixtures("any_size", "any_padding", "any_processor")
REAL = (torch.arange(12) < torch.tensor([[12], [3], [5]])).long()


@pytest.fixture(params=["counterpart", "routes"], autouse=True)
def way(request):
    if request.param == "routes":
        request.getfixturevalue("routes_alone")


class Pooled(nn.Module):
    """run(bert, call) gives the last states, and their mean reads the padding."""

    def __init__(self, run):
        super().__init__()
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
        config = BertConfig(vocab_size=50, hidden_size=128, initializer_range=0.1, **sizes)
        self.bert, self.run = BertModel(config).eval(), run

    def forward(self, input_ids, attention_mask):
        call = {"input_ids": input_ids, "attention_mask": attention_mask}
        return self.run(self.bert, call).mean(1)


def then(change):
    def run(bert, call):
        hidden = bert(**call)[0]
        with torch.no_grad():
            change(bert.encoder.layer[0].output)
        return hidden

    return run


def lent(bert, call):
    weights = {name: 1.2 * x for name, x in bert.named_parameters()}
    return functional_call(bert, weights, (), call)[0]


FOLLOWED = {
    "functional_call": lent,
    "a new weight": then(lambda x: setattr(x.dense, "weight", nn.Parameter(2 * x.dense.weight))),
    "an option": then(lambda x: setattr(x.LayerNorm, "eps", 1.0)),
    "training mode": then(nn.Module.train),
}
REFUSED = {
    "other memory": then(lambda x: setattr(x.dense.weight, "data", 2 * x.dense.weight.data)),
    "an update through data": then(lambda x: x.dense.weight.data.mul_(2)),
    "another dtype": then(nn.Module.bfloat16),
}


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("change", FOLLOWED)
def test_the_padding_comes_from_the_model_as_it_was(change, has_gradients):
    def results(model):
        weight = model.bert.encoder.layer[0].output.dense.weight
        with torch.set_grad_enabled(has_gradients):
            y = model(ids, REAL)
        return y, torch.autograd.grad(y[:, 0].sum(), weight) if has_gradients else None

    model, ids = Pooled(FOLLOWED[change]), torch.randint(50, REAL.shape)
    expected = results(copy.deepcopy(model))
    with accelerate(model, skip_padding=True) as handle:
        torch.testing.assert_close(results(model), expected, atol=1e-4, rtol=1e-4)
    assert "its padding reaches a result" in str(handle)


@pytest.mark.parametrize("treat", [accelerate, quantize])
@pytest.mark.parametrize("change", REFUSED)
@torch.no_grad()
def test_a_weight_that_is_gone_is_an_error(change, treat):
    model = Pooled(REFUSED[change])
    if treat is quantize and change == "other memory":
        model.run = then(lambda x: x.dense.weight.copy_(torch.randn(128, 128)))
    handle = treat(model, skip_padding=True)
    with pytest.raises(RuntimeError, match="changed a weight"):
        model(torch.randint(50, REAL.shape), REAL)
    assert "its padding reaches a result" in str(handle)
