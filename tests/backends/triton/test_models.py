"""Every attention type and builder on a GPU. Each test also runs on the CPU, as a rehearsal."""

import copy
from contextlib import nullcontext

import pytest
import torch
from model_helpers import WIDTH, decoder, encoder, steps

from fast_transformers import builders, use_backend
from fast_transformers.masking import LengthMask, TriangularCausalMask

CAUSAL = {"causal-linear", "causal-improved-clustered", "retention", "gated-linear", "delta"}
# These draw random planes, which differ between devices.
RANDOM = {"clustered", "improved-clustered", "causal-improved-clustered", "reformer"}
# These gather keys, which Triton refuses.
GATHERING = {"exact-topk"} | RANDOM - {"clustered"}
OPTIONS = {"n_layers": 1, "query_dimensions": 4, "clusters": 3, "topk": 5, "chunk_size": 4}
LENGTH = 12


@pytest.fixture(
    params=[
        ("cpu", "portable"),
        pytest.param(("cuda", None), marks=pytest.mark.gpu),
        pytest.param(("cuda", "triton"), marks=pytest.mark.gpu),
    ],
    ids=lambda place: f"{place[0]}-{place[1] or 'default'}",
)
def place(request):
    """A device and a back end."""
    return request.param


def outputs_and_gradients(model, run, device, backend):
    model = copy.deepcopy(model).to(device)
    torch.manual_seed(1)
    x = torch.randn(2, LENGTH, WIDTH).to(device).requires_grad_()
    cotangent = torch.randn(x.shape).to(device)
    lengths = LengthMask(torch.tensor([LENGTH, 7], device=device))
    with use_backend(backend) if backend else nullcontext():
        y = run(model, x, lengths)
    assert y.device == x.device
    gradients = torch.autograd.grad(y, [x, *model.parameters()], cotangent, materialize_grads=True)
    return [result.cpu() for result in (y, *gradients)]


def check(model, run, place, reference="cpu"):
    expected = outputs_and_gradients(model, run, reference, "portable")
    got = outputs_and_gradients(model, run, *place)
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)


def causal_mask(x):
    return TriangularCausalMask(LENGTH, device=x.device)


@pytest.mark.parametrize("name", builders.AttentionBuilder().available_attentions)
def test_encoder(place, name):
    def run(model, x, lengths):
        return model(x, causal_mask(x) if name in CAUSAL else None, lengths)

    model = encoder(f"{name}:linear" if name == "conditional-full" else name, **OPTIONS)
    device, backend = place
    if backend == "triton" and name in GATHERING:
        with pytest.raises(RuntimeError, match="The triton back end cannot run"):
            outputs_and_gradients(model, run, *place)
    else:
        check(model, run, place, device if name in RANDOM else "cpu")


@pytest.mark.parametrize("types", [("full", "linear"), ("causal-linear", "full")], ids="-".join)
def test_decoder(place, types):
    def run(model, x, lengths):
        return model(x, x.flip(1), x_mask=causal_mask(x), memory_length_mask=lengths)

    check(decoder(*types, **OPTIONS), run, place)


@pytest.mark.parametrize("name", builders.RecurrentAttentionBuilder().available_attentions)
def test_recurrent_encoder(place, name):
    model = encoder(name, builders.RecurrentEncoderBuilder, n_layers=1)
    check(model, lambda model, x, lengths: steps(model, x)[0], place)


@pytest.mark.parametrize("name", builders.RecurrentCrossAttentionBuilder().available_attentions)
def test_recurrent_decoder(place, name):
    model = decoder("full", name, builders.RecurrentDecoderBuilder, n_layers=1)
    check(model, lambda model, x, lengths: steps(model, x, x.flip(1), lengths)[0], place)
