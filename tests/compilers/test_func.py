"""torch.func sees through every type, and agrees with plain autograd on the kernels."""

import pytest
import torch
from compilers.stacks import TYPES, Decoder, Encoder, any_encoder, loss, output_and_gradients
from torch.func import functional_call, grad, jvp, stack_module_state, vmap
from torch.testing import assert_close

from fast_transformers import use_backend
from fast_transformers.attention_registry import AttentionRegistry
from fast_transformers.functional import aft
from fast_transformers.masking import LengthMask

every_type = pytest.mark.parametrize("name", TYPES)


@every_type
@pytest.mark.parametrize("stack", [Encoder, Decoder])
def test_grad(stack, name):
    model, inputs = stack(name), stack.inputs(70)
    weights = dict(model.named_parameters())
    found = grad(lambda weights: loss(functional_call(model, weights, inputs)))(weights)
    assert_close(tuple(found.values()), output_and_gradients(model, model, inputs)[1])


@pytest.mark.filterwarnings("ignore:.*not strictly causal")
@pytest.mark.parametrize("name", AttentionRegistry.keys)
def test_vmap_gives_per_sample_outputs_and_gradients(name):
    model, inputs = any_encoder(name, rotary=True), Encoder.inputs(7)

    def one(weights, x, length):
        y = functional_call(model, weights, (x[None], None, LengthMask(length[None], 7)))
        return loss(y), y

    mapped = vmap(grad(one, has_aux=True), in_dims=(None, 0, 0), randomness="same")
    torch.manual_seed(1)
    gradients, y = mapped(dict(model.named_parameters()), *inputs)
    for sample in range(3):
        x, length = (x[sample, None] for x in inputs)
        torch.manual_seed(1)
        expected = output_and_gradients(model, model, (x, None, LengthMask(length, 7)))
        assert_close((y[sample], tuple(x[sample] for x in gradients.values())), expected)


@pytest.mark.parametrize("name", ["full", "delta"])
def test_vmap_over_bool_masks(name):
    model, (x, _), real = Encoder(name).stack, Encoder.inputs(4), torch.rand(3, 4) > 0.3
    mapped = vmap(lambda x, real: model(x[None], length_mask=real[None])[0])(x, real)
    assert_close(mapped, model(x, length_mask=real))


@every_type
def test_vmap_runs_an_ensemble(name):
    models, inputs = [Encoder(name) for _ in range(2)], Encoder.inputs(7)
    weights, _ = stack_module_state(models)
    mapped = vmap(lambda weights: functional_call(models[0], weights, inputs))(weights)
    assert_close(mapped, torch.stack([model(*inputs) for model in models]))


@every_type
def test_jvp(name):
    model, (x, lengths) = Encoder(name), Encoder.inputs(7)
    tangent = torch.randn_like(x)
    _, slope = jvp(lambda x: loss(model(x, lengths)), (x,), (tangent,))
    (gradient,) = torch.autograd.grad(loss(model(x.requires_grad_(), lengths)), x)
    assert_close(slope, (gradient * tangent).sum())


def test_grad_through_aft_in_blocks(monkeypatch):
    monkeypatch.setattr(aft, "_BLOCK_ELEMENTS", 1)
    model, (x, _) = any_encoder("aft-full", aft_legacy=True), Encoder.inputs(7)
    found = grad(lambda x: loss(model(x)))(x)
    assert_close(found, torch.autograd.grad(loss(model(x.requires_grad_())), x)[0])


def test_vmap_draws_attention_dropout_as_it_is_told():
    model, inputs = Encoder("full", attention_dropout=0.5).train(), Encoder.inputs(7)
    for randomness in ("same", "different"):
        y = vmap(lambda _: model(*inputs), randomness=randomness)(torch.zeros(2))
        assert torch.equal(y[0], y[1]) == (randomness == "same")


def test_a_forced_native_back_end_says_that_it_cannot():
    model, (x, lengths) = Encoder("full"), Encoder.inputs(7)
    with use_backend("native"), pytest.raises(RuntimeError, match=r"torch\.func"):
        grad(lambda x: loss(model(x, lengths)))(x)
