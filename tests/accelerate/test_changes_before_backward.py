"""Whatever torch lets a caller change between forward and backward may still be changed."""

import copy
from functools import partial

import pytest
import torch
from integrations.huggingface.tiny import build
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from fast_transformers import accelerate
from fast_transformers.functional import dense

pytestmark = pytest.mark.usefixtures("any_size", "any_processor")


@pytest.fixture(autouse=True)
def any_dense_size(monkeypatch):
    monkeypatch.setattr(dense, "SMALLEST_TRAINED_PRODUCT", 0)
    monkeypatch.setattr(dense, "SMALLEST_TRAINED", 0)


class Calls(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, *args):
        return self.function(*args) if self.inner is None else self.function(self.inner, *args)


def floats(*shape):
    return torch.randn(shape, requires_grad=True)


def bools(*shape):
    return torch.rand(shape).index_fill(-1, torch.tensor(0), 0) < 0.7


def sdpa(mask, shape=(2, 2, 6, 8), autocast=False, **options):
    function = partial(functional.scaled_dot_product_attention, **options)
    model = Calls(torch.autocast("cpu", enabled=autocast)(lambda *x: function(*x)))
    return model, [floats(*shape), floats(*shape), floats(*shape), mask]


def multi_head(padding, mask, **options):
    module = nn.MultiheadAttention(8, 2, **options)
    model = Calls(lambda f, x, y, a, b: f(x, y, y, a, False, b)[0], module)
    return model, [floats(6, 6, 8), floats(6, 6, 8), padding, mask]


def language_model(mask, **options):
    model = build("llama", **options).model
    call = Calls(lambda f, x, m: f(inputs_embeds=x, attention_mask=m, use_cache=False)[0], model)
    return call, [floats(2, 6, model.config.hidden_size), mask]


def half_norm():
    norm = build("llama").model.norm.bfloat16()
    return norm, [floats(2, 6, len(norm.weight)).bfloat16()]


LAYER = {"d_model": 8, "nhead": 2, "dim_feedforward": 16, "batch_first": True}
CASES = {
    "bool mask": lambda: sdpa(bools(6, 6)),
    "key mask": lambda: sdpa(bools(2, 1, 1, 6)),
    "float mask with dropout": lambda: sdpa(torch.randn(6, 6), dropout_p=0.3),
    "float mask under autocast": lambda: sdpa(torch.randn(6, 6), autocast=True),
    "learnt mask": lambda: sdpa(floats(6, 6)),
    "five axes": lambda: sdpa(torch.randn(6, 6), (2, 1, 2, 6, 8)),
    "transposed rows": lambda: (Calls(lambda f, x: f(x.mT), nn.Linear(6, 8)), [floats(2, 6, 8)]),
    "frozen linear": lambda: (nn.Linear(8, 8).requires_grad_(False), [floats(6, 8)]),
    "dropout": lambda: (Calls(lambda x: functional.dropout(x, 0.3)), [floats(6, 8)]),
    "norm": lambda: (nn.LayerNorm(8), [floats(6, 8)]),
    "half norm": half_norm,
    "heads, bools": lambda: multi_head(~bools(6, 6), ~bools(6, 6), batch_first=True),
    "heads, floats": lambda: multi_head(torch.randn(6, 6), torch.randn(6, 6)),
    "heads, float padding": lambda: multi_head(torch.randn(6, 6), None, dropout=0.3),
    "heads, float mask": lambda: multi_head(None, torch.randn(6, 6), dropout=0.3),
    "heads, rare option": lambda: multi_head(~bools(6, 6), None, add_zero_attn=True),
    "encoder": lambda: (nn.TransformerEncoderLayer(**LAYER), [floats(2, 6, 8), torch.randn(6, 6)]),
    "decoder": lambda: (nn.TransformerDecoderLayer(**LAYER), [floats(2, 6, 8), floats(2, 5, 8)]),
    "llama": lambda: language_model(bools(2, 1, 6, 6)),
    "eager llama": lambda: language_model(torch.randn(2, 1, 6, 6), attn_implementation="eager"),
}


def gradients(model, inputs, changed=None):
    """With `changed`, that one of the inputs, the output and the weights is overwritten."""
    model.zero_grad(), torch.manual_seed(1)
    given = [x if x is None else x.clone() for x in inputs]
    y = model(*given)
    total = (y * torch.arange(y.numel()).view(y.shape).sin()).sum()
    if changed is not None and (x := [*given, y, *model.parameters()][changed]) is not None:
        x.detach().zero_()
    wanted = [x for x in (*inputs, *model.parameters()) if x is not None and x.requires_grad]
    return torch.autograd.grad(total, wanted, allow_unused=True, materialize_grads=True)


@pytest.mark.parametrize("case", CASES)
def test_what_torch_lets_change(case):
    untouched, inputs = CASES[case]()
    weights, allowed = copy.deepcopy(untouched.state_dict()), []
    for index in range(len(inputs) + 1 + len(list(untouched.parameters()))):
        try:
            gradients(untouched, inputs, index)
            allowed.append(index)
        except RuntimeError as error:
            assert "inplace" in str(error)
        untouched.load_state_dict(weights)
    with accelerate(model := untouched) as handle:
        expected = gradients(model, inputs)
        for index in allowed:
            assert_close(gradients(model, inputs, index), expected)
            model.load_state_dict(weights)
    assert allowed
    assert case == "dropout" or "Routed:\n  nothing" not in str(handle)
