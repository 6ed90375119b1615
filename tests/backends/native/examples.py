"""One fixed call of each differentiable operator, with every float input that it takes."""

from functools import partial

import oracles
import torch

from fast_transformers.functional import delta_attention, linear_attention, softmax_attention
from fast_transformers.functional.softmax import gathered_attention

OPERATORS = ("softmax", "gathered", "global", "causal", "decayed", "gated", "delta")


def example(operator, length, dtype=torch.float32, *, batch=1, heads=2, width=20):
    """A function, and its tensors by name. The states are `memory` and `key_sum`."""
    tensors = oracles.random_qkv(batch, length, length, heads, 1, width, width, dtype)
    wide = torch.promote_types(dtype, torch.float32)
    rand = partial(torch.rand, dtype=wide)
    if operator in ("softmax", "gathered"):
        tensors["mask"] = rand(length, length)
        if operator == "softmax":
            return partial(softmax_attention, causal=True), tensors
        groups = torch.arange(length).remainder(3).expand(batch, heads, length)
        indices = torch.arange(length).flip(0).expand(batch, heads, 3, length)
        return partial(gathered_attention, groups=groups, indices=indices), tensors

    tensors["memory"] = rand(batch, 1, width, width)
    if operator in ("decayed", "gated", "delta"):
        tensors["log_decay"] = -0.1 * rand(tensors["k"].shape[: 4 if operator == "gated" else 3])
    if operator == "delta":

        def delta(memory, **tensors):
            return delta_attention(**tensors, state=memory, normalize_qk=True)

        return delta, tensors | {"beta": rand(batch, length, 1)}

    def linear(memory, key_sum, **tensors):
        return linear_attention(**tensors, state=(memory, key_sum), causal=operator != "global")

    return linear, tensors | {"key_sum": rand(batch, 1, width)}
