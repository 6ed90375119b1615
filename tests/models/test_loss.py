"""`loss` is the cross entropy of `forward`, with any head and in any precision."""

import copy

import pytest
import torch
from models.helpers import VOCABULARY, small_model
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from fast_transformers.models import _loss


def plain_loss(model, tokens, real=None):
    targets = tokens[:, 1:] if real is None else tokens[:, 1:].where(real[:, 1:], -100)
    return cross_entropy(model(tokens, real)[:, :-1].flatten(0, 1).float(), targets.flatten())


def by_place(x):
    """Depends on the sample and on the position."""
    return x / torch.arange(1, x.shape[:2].numel() + 1).view(2, -1, 1)


class Placed(nn.Linear):
    def forward(self, x):
        return by_place(super().forward(x))


HEADS = {
    "hook": lambda x: x.head.register_forward_hook(lambda _, x, y: by_place(y)),
    "pre-hook": lambda x: x.head.register_forward_pre_hook(lambda _, x: by_place(x[0])),
    "backward hook": lambda x: x.head.register_full_backward_hook(lambda _, x, y: (by_place(*x),)),
    "subclass": lambda x: setattr(x.head, "__class__", Placed),
    "patch": lambda x: setattr(x.head, "forward", lambda y: by_place(y @ x.head.weight.t())),
    "torch's": lambda x: setattr(x, "head", nn.Sequential(nn.Softmax(1), x.head)),
}


@pytest.mark.parametrize("lengths", [[6, 6], [6, 3]])
@pytest.mark.parametrize("head", HEADS)
def test_a_head_of_ones_own_gets_the_batch_as_it_is(head, lengths, monkeypatch):
    monkeypatch.setattr(_loss, "_LOGITS_AT_ONCE", 2 * VOCABULARY)
    model, tokens = small_model("full"), torch.randint(VOCABULARY, (2, 6))
    real = torch.arange(6) < torch.tensor(lengths)[:, None]
    HEADS[head](model)
    found, expected = (
        (loss, torch.autograd.grad(loss, [*model.parameters()]))
        for loss in (model.loss(tokens, real), plain_loss(model, tokens, real))
    )
    assert_close(found, expected)


def assert_near(found, expected, dtype):
    for a, b in zip(found, expected, strict=True):
        assert (a.double() - b).norm() <= 4 * torch.finfo(dtype).eps * b.norm()


@pytest.mark.parametrize("scale", [1, 128])
@pytest.mark.parametrize("rows", [4, 2048], ids=["many pieces", "one piece"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_has_the_gradients_of_float64(
    dtype, autocast, bias, rows, scale, monkeypatch
):
    """All rows pull one way: their sum is beyond float16, and a running sum in halves stalls."""
    monkeypatch.setattr(_loss, "_LOGITS_AT_ONCE", rows * 8)
    head, x = nn.Linear(4, 8, bias), torch.full((1024, 4), 100.0)
    head.weight.data *= 0.01
    head, x = (head, x) if autocast else (head.to(dtype), x.to(dtype))
    targets, exact = torch.zeros(len(x), dtype=torch.int64), copy.deepcopy(head).double()
    expected = torch.autograd.grad(cross_entropy(exact(x.double()), targets), [*exact.parameters()])
    with torch.autocast("cpu", dtype, autocast):
        loss = _loss.head_loss(head, x, targets, 8) / len(x)
    found = torch.autograd.grad(scale * loss, [*head.parameters()])
    assert_near(found, [scale * g for g in expected], dtype)


@pytest.mark.parametrize("scale", [1, 64])
def test_a_float16_model_has_finite_gradients(scale):
    model = small_model("local", n_layers=1)
    model.encoder.norm.weight.data.fill_(100)
    model.head.weight.data *= 0.003
    model, tokens = model.half(), torch.full((8, 128), 7)
    exact = copy.deepcopy(model).double()
    (scale * model.loss(tokens)).backward()
    (scale * plain_loss(exact, tokens)).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert_near([model.head.weight.grad], [exact.head.weight.grad], torch.float16)
    # The stack's own backward pass rounds, whichever way the loss was found.
    norm = model.encoder.norm.weight
    (expected,) = torch.autograd.grad(scale * plain_loss(model, tokens), norm)
    assert_near([norm.grad], [expected.double()], torch.bfloat16)
