"""Tiny encoders and decoders whose arguments are all tensors, as compilers and exporters want."""

import torch
from model_helpers import WIDTH, decoder, encoder

from fast_transformers.masking import LengthMask, TriangularCausalMask

TYPES = ["full", "linear", "causal-linear", "local", "retention", "gated-linear", "delta"]
NO_DROPOUT = {"dropout": 0.0, "attention_dropout": 0.0}


def any_encoder(name, **options):
    """One layer of any registered type, with options under which it really approximates."""
    name = "conditional-full:linear" if name == "conditional-full" else name
    small = {"clusters": 2, "topk": 3, "chunk_size": 2, "rounds": 2, "max_sequence_length": 8}
    return encoder(name, **{"n_layers": 1, "query_dimensions": 4, **small, **options})


def _causal_mask(names, x):
    return None if "linear" in names else TriangularCausalMask(x.shape[1], device=x.device)


class Encoder(torch.nn.Module):
    """One layer for each name; causal unless one of them is "linear"."""

    def __init__(self, *names, **options):
        super().__init__()
        self.names = names
        self.stack = encoder(list(names), **{"n_layers": len(names), **NO_DROPOUT, **options})

    def forward(self, x, lengths):
        return self.stack(x, _causal_mask(self.names, x), LengthMask(lengths, x.shape[1]))

    @staticmethod
    def inputs(length, batch=3):
        return torch.randn(batch, length, WIDTH), torch.linspace(length, length // 2, batch).long()


class Decoder(torch.nn.Module):
    """Likewise, with linear cross attention behind the linear types, and full behind the rest."""

    def __init__(self, *names, **options):
        super().__init__()
        self.names = names
        cross = "linear" if "linear" in names[0] else "full"
        options = {"n_layers": len(names), **NO_DROPOUT, **options}
        self.stack = decoder(list(names), cross, **options)

    def forward(self, x, lengths, memory, memory_lengths):
        return self.stack(
            x,
            memory,
            x_mask=_causal_mask(self.names, x),
            x_length_mask=LengthMask(lengths, x.shape[1]),
            memory_length_mask=LengthMask(memory_lengths, memory.shape[1]),
        )

    @staticmethod
    def inputs(length, batch=3):
        return *Encoder.inputs(length, batch), *Encoder.inputs(length + 2, batch)


def loss(y):
    """Not a plain sum, whose gradient a final norm would cancel."""
    weights = torch.arange(y.shape[-1]).sin() / y.shape[1]
    # The last bias's gradient adds each weight once per token. In few bits, any order is exact.
    return (y * weights.bfloat16().float()).sum()


def output_and_gradients(run, model, inputs):
    y = run(*inputs)
    return y, torch.autograd.grad(loss(y), list(model.parameters()), materialize_grads=True)
