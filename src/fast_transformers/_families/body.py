"""A published stack in our layers, from its ids to its last state."""

from typing import Any

import torch
from torch import Tensor, nn

from .._layers.dense import dropped, project
from .._layers.embeddings import Embeddings
from .._replay.passes import may_replay_pass, replayed_pass
from .._support import memory as pool
from .._support.values import can_read
from .plan import SLIDING, Plan


class Body(nn.Module):
    """dropout(stack(embedding(inputs))), with a TransformerEncoder or a TransformerDecoder."""

    #: Set by an owner that shows it to nobody, and drops it when a weight or an option changes.
    is_sealed = False

    def __init__(self, embedding: Embeddings, stack: nn.Module, plan: Plan) -> None:
        super().__init__()
        self.embedding, self.dropout = embedding, nn.Dropout(plan.last_dropout)
        self.stack: Any = stack
        self.pooler: nn.Module | None = None  # The Linear of BERT's pooler.
        self.causal, self.cross, self.rotary = plan.causal, plan.cross, plan.rope is not None
        #: Whether it matters how far apart two tokens lie in the batch, apart from their positions.
        self.counts_distance = plan.buckets is not None or SLIDING in plan.kinds()

    def forward(
        self,
        inputs: Tensor,
        real: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        types: Tensor | None = None,
        memory: Tensor | None = None,
        memory_real: Tensor | None = None,
        skip_padding: bool = False,
        pool: bool = False,
    ) -> Any:
        """The last state, (N, L, width).

        A padded token that sees no key gets zeros from attention. T5 and MPNet give it a mean.

        Args:
            inputs: Ids (N, L), or their embeddings (N, L, width).
            real: Bool (N, L): the tokens that are no padding.
            positions: (N or 1, L): transformers' position_ids. By default the family's own.
            types: (N or 1, L): its token_type_ids.
            memory: (N, S, width), which a body with cross attention needs.
            memory_real: Bool (N, S).
            skip_padding: Padded positions give zeros. They are not computed, unless there is a
                memory, or leaving them out would bring real tokens nearer to each other.
            pool: Also returns tanh(pooler(the first state)). It excludes `skip_padding`.
        """
        if self.cross and memory is None:
            raise ValueError("memory is None, but this stack has cross attention.")
        tokens = self.embedding.checked(inputs, positions, types)
        real, memory_real = _if_padded(real), _if_padded(memory_real)
        if skip_padding and real is not None and self._can_pack(real):
            return self._run_packed(tokens, real)
        y = self.run(*tokens, real, memory, memory_real, pool=pool)
        return y.where(real[..., None], 0) if skip_padding and real is not None else y

    def run(
        self,
        inputs: Tensor,
        positions: Tensor,
        types: Tensor | None,
        real: Tensor | None = None,
        memory: Tensor | None = None,
        memory_real: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        pool: bool = False,
    ) -> Any:
        """All the arithmetic. The first three arguments come from `embedding.checked`."""
        if may_replay_pass(self, inputs):
            each = "NL" if cu_seqlens is None else ".L"
            places = [x if x is None else _for_each(x, inputs) for x in (positions, types)]
            given = inputs, *places, real, memory, memory_real, cu_seqlens
            axes = each.ljust(inputs.dim(), "."), each, each, each, "NS.", "NS", "B"
            if (y := replayed_pass(self, Body.run, given, axes, pool)) is not None:
                return y
        x = self.embedding.embed(inputs, positions, types)
        if self.cross:
            x = self.stack(x, memory, x_length_mask=real, memory_length_mask=memory_real)
        else:
            rotary = positions if self.rotary else None
            x = self.stack(x, length_mask=real, cu_seqlens=cu_seqlens, positions=rotary)
        x = dropped(self.dropout, x)
        return (x, torch.tanh(project(self.pooler, x[:, 0]))) if pool else x

    def _can_pack(self, real: Tensor) -> bool:
        if self.cross or not can_read(real) or not real.any():
            return False
        if not self.counts_distance:
            return True
        runs = real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(1)
        return bool(runs.max() <= 1)

    def _run_packed(self, tokens: tuple[Tensor | None, ...], real: Tensor) -> Tensor:
        packed: Any = [
            x if x is None else x.expand(*real.shape, *x.shape[2:])[real][None] for x in tokens
        ]
        boundaries = nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
        y = self.run(packed[0], packed[1], packed[2], cu_seqlens=boundaries)[0]
        padded = pool.empty(y, (real.numel(), y.shape[1])).zero_()
        return padded.index_copy_(0, real.flatten().nonzero()[:, 0], y).view(*real.shape, -1)


def _for_each(ids: Tensor, inputs: Tensor) -> Tensor:
    """A row for each sample, so that one recording serves every batch size."""
    return ids.expand(len(inputs), -1) if ids.shape[0] == 1 != inputs.shape[0] else ids


def _if_padded(real: Tensor | None) -> Tensor | None:
    return None if real is None or (can_read(real) and real.all()) else real
