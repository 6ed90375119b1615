"""Tiny models and inputs for the tests of modules and of generation."""

import torch

from fast_transformers.builders import TransformerDecoderBuilder, TransformerEncoderBuilder

WIDTH = 16
TINY = {
    "n_layers": 2,
    "n_heads": 4,
    "query_dimensions": 6,
    "value_dimensions": 4,
    "feed_forward_dimensions": 8,
}
PAPER_TYPES = ["gated-deltanet", "kda", "gla", "mamba2"]
CAUSAL_TYPES = ["full", "local", "causal-linear", "retention", "gated-linear", "delta"]
CAUSAL_TYPES += PAPER_TYPES


def encoder(attention_type="full", builder=TransformerEncoderBuilder, **options):
    options = {**TINY, "local_context": 6, "attention_type": attention_type, **options}
    return builder.from_dictionary(options).get().eval()


def decoder(self_type="full", cross_type="full", builder=TransformerDecoderBuilder, **options):
    types = {"self_attention_type": self_type, "cross_attention_type": cross_type}
    return builder.from_dictionary({**TINY, "local_context": 6, **types, **options}).get().eval()


def sequence(*numbers):
    """Batch 1, one head, width 1."""
    return torch.tensor(numbers, dtype=torch.float32).view(1, -1, 1, 1)


def zero_qk(attention, values, *masks, **keywords):
    """With queries and keys at zero, each output is the mean of the visible values."""
    v = sequence(*values)
    zeros = torch.zeros_like(v)
    return attention.eval()(zeros, zeros, v, *masks, **keywords).flatten().tolist()


def steps(model, x, *context, state=None):
    outputs = []
    for token in x.unbind(1):
        y, state = model(token, *context, state=state)
        outputs.append(y)
    return torch.stack(outputs, 1), state


def leaves(state):
    """The tensors of a state, which must be nothing but lists and plain tensors."""
    if type(state) is torch.Tensor:
        return [state]
    assert type(state) is list
    return [tensor for part in state for tensor in leaves(part)]
