"""Every registered attention, with and without a causal mask, behind one way of calling it."""

import warnings
from typing import NamedTuple

import pytest
import torch
from model_helpers import PAPER_TYPES

from fast_transformers.attention_registry import AttentionRegistry
from fast_transformers.builders import TransformerEncoderBuilder
from fast_transformers.feature_maps import Favor
from fast_transformers.masking import FullMask, LengthMask, TriangularCausalMask

HEADS, WIDTH, LENGTH = 2, 4, 13
# Small enough that at LENGTH each approximation really leaves something out. A new type with a
# required option gets a value here.
OPTIONS = {
    "n_layers": 1,
    "n_heads": HEADS,
    "query_dimensions": WIDTH,
    "value_dimensions": WIDTH,
    "feed_forward_dimensions": 8,
    "local_context": 5,
    "topk": 4,
    "clusters": 3,
    "iterations": 3,
    "chunk_size": 3,
    "rounds": 2,
    "block_size": 2,
    "n_blocks": 4,
    "length_limit": 4,
    "max_sequence_length": 80,
    "aft_parameterization": 2,
}
# The RMSNorm of a head as narrow as WIDTH magnifies rounding errors without bound, unless its eps
# is large. tests/attention/test_papers.py checks the usual eps against the errors of transformers.
WELL_CONDITIONED = {name: {"norm_eps": 1.0} for name in PAPER_TYPES}
# Options that switch a type to other code.
VARIANTS = {
    "favor": ("linear", {"feature_map": Favor.factory(n_dims=8, stabilize=True)}),
    "causal-favor": ("causal-linear", {"feature_map": Favor.factory(n_dims=8)}),
    "aft-full-legacy": ("aft-full", {"aft_legacy": True}),
    "aft-simple-legacy": ("aft-simple", {"aft_legacy": True}),
    "reformer-masked": ("reformer", {"masked": True}),
}


class Subject(NamedTuple):
    label: str
    name: str
    options: dict
    causal: bool

    def encoder(self, **options):
        """An encoder around the attention, in eval mode."""
        options = {**OPTIONS, **self.options, **options}
        builder = TransformerEncoderBuilder.from_dictionary(options)
        try:
            builder.attention_type = self.name
            encoder = builder.get()
        except TypeError:  # A wrapper.
            builder.attention_type = f"{self.name}:{'causal-linear' if self.causal else 'linear'}"
            encoder = builder.get()
        return encoder.eval()

    def build(self, **options):
        """The inner attention alone."""
        return self.encoder(**options).layers[0].attention.inner_attention

    def run(self, attention, tensors, real=None, *, attn_mask=None, seed=1):
        """Self attention as a layer calls it. `real` is bool (N, L), or a length per sample."""
        q, k, v, inputs = tensors
        batch, length = q.shape[:2]
        if attn_mask is None:
            attn_mask = TriangularCausalMask(length) if self.causal else FullMask(length)
        if isinstance(real, list):
            lengths = LengthMask(real, length)
        else:
            lengths = FullMask(batch, length) if real is None else FullMask(real)
        gates = {"inputs": inputs} if getattr(attention, "needs_input", False) else {}
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        return attention(q, k, v, attn_mask, lengths, lengths, **gates)


def draw(batch=2, length=LENGTH, dtype=torch.float32):
    """Queries, keys, values and the layer's input."""
    shapes = [(batch, length, HEADS, WIDTH)] * 3 + [(batch, length, HEADS * WIDTH)]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def with_gradients(function, attention, tensors):
    """function(tensors), then its gradients for the tensors and the attention's parameters."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    y = function(leaves)
    cotangent = torch.arange(y.numel()).sin().view(y.shape).to(y.dtype)
    leaves += attention.parameters()
    return [y, *torch.autograd.grad(y, leaves, cotangent, materialize_grads=True)]


def refuses(subject, attn_mask=None):
    """Whether the type raises an error about this mask, by default that of the subject."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not strictly causal")
            subject.run(subject.build(), draw(), attn_mask=attn_mask)
    except (ValueError, RuntimeError) as error:
        if "attn_mask" not in str(error):
            raise
        return True
    return False


def candidates():
    registered = {name: (name, WELL_CONDITIONED.get(name, {})) for name in AttentionRegistry.keys}
    for label, (name, options) in {**registered, **VARIANTS}.items():
        yield Subject(label, name, options, causal=False)
        yield Subject(f"{label}+causal", name, options, causal=True)


SUBJECTS = [subject for subject in candidates() if not refuses(subject)]


def over(subjects):
    return pytest.mark.parametrize("subject", subjects, ids=lambda subject: subject.label)
