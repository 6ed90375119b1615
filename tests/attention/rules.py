"""Types written outside the package: the manual's, and one with every kind of state."""

import re
from pathlib import Path

import torch

from fast_transformers.attention import InnerAttention
from fast_transformers.attention_registry import AttentionRegistry
from fast_transformers.attention_registry.derive import register_class

_MANUAL = (Path(__file__).parents[2] / "docs" / "custom-attention.md").read_text(encoding="utf-8")
_CLASS = re.search(r"^class NearAndFar.*?\n\n\n", _MANUAL, re.MULTILINE | re.DOTALL)[0]


class Everything(InnerAttention):
    always_causal = True
    needs_input = True

    def __init__(self, model_dimensions: int, n_heads: int, value_dimensions: int):
        super().__init__()
        self.beta = torch.nn.Linear(model_dimensions, n_heads)
        self.taps = torch.nn.Parameter(torch.randn(n_heads * value_dimensions, 4))

    def attend(self, q, k, v, context):
        v = context.convolve(v.flatten(2), self.taps, silu=True).view(v.shape)
        beta = self.beta(context.inputs).sigmoid()
        y = context.softmax_attention(q, k, v) + context.delta_attention(
            q, k, v, beta, normalize_qk=True
        )
        return context.convolve(y.flatten(2), self.taps[:, :2]).view(y.shape)


OUTSIDERS = ["near-and-far", "everything"]


def register():
    exec(_CLASS, {"InnerAttention": InnerAttention, "torch": torch})
    register_class(AttentionRegistry, "everything", Everything)
