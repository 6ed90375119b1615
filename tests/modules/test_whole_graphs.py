"""Masks, events and options stay out of a compiler's way."""

import pytest
import torch
from model_helpers import WIDTH, decoder, encoder
from torch.testing import assert_close

from fast_transformers.masking import LengthMask, TriangularCausalMask
from fast_transformers.utils import to_recurrent


@pytest.mark.parametrize("names", [["full", "local"], ["causal-linear", "delta"], ["linear"]])
def test_one_graph_serves_every_length(names):
    model, graphs = encoder(names, rotary=True, n_kv_heads=2), []

    def run(x, lengths):
        mask = None if names == ["linear"] else TriangularCausalMask(x.shape[1])
        return model(x, mask, LengthMask(lengths, x.shape[1]))

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for length in (5, 9):
        x, lengths = torch.randn(2, length, WIDTH), torch.tensor([length, 3])
        torch._dynamo.mark_dynamic(x, 1)
        with torch.no_grad():
            assert_close(compiled(x, lengths), run(x, lengths))
    assert len(graphs) == 1


@pytest.mark.parametrize("names", [["full", "local"], ["retention", "gated-linear"], ["linear"]])
def test_export_with_a_dynamic_length(names):
    class Causal(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = encoder(names, rotary=True)

        def forward(self, x, real):
            mask = None if names == ["linear"] else TriangularCausalMask(x.shape[1])
            return self.encoder(x, mask, real)

    def inputs(length):
        return torch.randn(2, length, WIDTH), torch.rand(2, length) > 0.3

    model, axes = Causal(), {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    exported = torch.export.export(model, inputs(5), dynamic_shapes=(axes, axes)).module()
    for other in (inputs(9), inputs(1)):
        assert_close(exported(*other), model(*other))


def test_prefill_and_steps_compile():
    model = to_recurrent(decoder(["full", "local", "delta"], "linear", n_layers=3, rotary=True))
    x, real = torch.randn(2, 5, WIDTH), LengthMask([5, 2])

    def run():
        _, state = model.prefill(x, x, length_mask=real)
        return model(x[:, 0], x, state=state)

    with torch.no_grad():
        assert_close(torch.compile(run, fullgraph=True, backend="eager")(), run())


@pytest.mark.parametrize("name", ["full", "delta"])
def test_vmap_over_samples_with_their_own_masks(name):
    model, x, real = encoder(name), torch.randn(3, 4, WIDTH), torch.rand(3, 4) > 0.3
    mapped = torch.vmap(lambda x, real: model(x[None], length_mask=real[None])[0])(x, real)
    assert_close(mapped, model(x, length_mask=real))


def test_models_are_built_on_the_meta_device():
    with torch.device("meta"):
        model = encoder(["delta", "gated-linear"], normalization="rms")
    assert all(parameter.is_meta for parameter in model.parameters())
