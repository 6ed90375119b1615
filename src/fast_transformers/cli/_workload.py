"""The call that `bench` measures: one attention on random queries, keys and values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..builders import AttentionBuilder
from ..masking import TriangularCausalMask

SDPA = "SDPA"


@dataclass(frozen=True)
class Workload:
    """All that is the same for every attention and length."""

    batch: int
    heads: int
    width: int
    dtype: str
    device: str
    backend: str | None
    causal: bool
    train: bool
    local_context: int
    clusters: int
    topk: int

    def prepare(self, attention: str, length: int) -> Callable[[], tuple[Tensor, ...]]:
        """Allocates the inputs. The call gives the output, then in training the gradients."""
        torch.manual_seed(0)
        # Each side gets the layout that it prefers.
        axes = (self.heads, length) if attention == SDPA else (length, self.heads)
        shape = self.batch, *axes, self.width
        q, k, v = leaves = [self._random(*shape) for _ in "qkv"]
        if attention == SDPA:
            forward = partial(scaled_dot_product_attention, q, k, v, is_causal=self.causal)
        else:
            module = self.build(attention, length)
            mask = TriangularCausalMask(length, device=self.device) if self.causal else None
            forward = partial(module, q, k, v, mask)
            if module.needs_input:
                leaves.append(self._random(self.batch, length, self.heads * self.width))
                forward = partial(forward, inputs=leaves[-1])
            leaves += module.parameters()
        if not self.train:
            return torch.no_grad()(lambda: (forward(),))
        upstream = self._random(*shape).detach()

        def train() -> tuple[Tensor, ...]:
            output = forward()
            # Reformer attention has no use for the keys.
            return output, *torch.autograd.grad(output, leaves, upstream, allow_unused=True)

        return train

    def build(self, attention: str, length: int) -> torch.nn.Module:
        module: torch.nn.Module = AttentionBuilder.from_kwargs(
            query_dimensions=self.width,
            model_dimensions=self.heads * self.width,
            n_heads=self.heads,
            max_sequence_length=length,
            attention_dropout=0.0,
            local_context=self.local_context,
            clusters=self.clusters,
            topk=self.topk,
        ).get(attention)
        return module.to(self.device, getattr(torch, self.dtype)).train(self.train)

    def _random(self, *shape: int) -> Tensor:
        dtype = getattr(torch, self.dtype)
        return torch.randn(shape, dtype=dtype, device=self.device, requires_grad=self.train)
