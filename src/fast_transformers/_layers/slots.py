"""What published models put into our layers, beyond what the builders offer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .dense import Activation, embed, normalize, project, project_dropped, project_gated


class FeedForward(nn.Module):
    """down(dropout(activation(up(x)))). If `gated`, down(dropout(activation(gate(x)) · up(x))).

    With a joined activation such as swiglu, `up` has both matrices, and so `d_up` is 2 · d_ff.
    The block applies `output_dropout` as it adds the result.
    """

    gate: nn.Module | None

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        activation: Activation,
        d_up: int | None = None,
        gated: bool = False,
        bias: bool = True,
        hidden_rate: float = 0.0,
        output_rate: float = 0.0,
    ) -> None:
        super().__init__()
        self.gate = nn.Linear(d_model, d_ff, bias) if gated else None
        self.up = nn.Linear(d_model, d_up or d_ff, bias)
        self.down = nn.Linear(d_ff, d_model, bias)
        self.activation = activation
        self.dropout, self.output_dropout = nn.Dropout(hidden_rate), nn.Dropout(output_rate)

    def _saved_options(self) -> dict[str, Any]:
        sizes = {"d_model": "out_features", "d_ff": "in_features"}
        options = {name: getattr(self.down, size, 1) for name, size in sizes.items()}
        return options | {"gated": self.gate is not None, "bias": getattr(self.down, "bias", None)}

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            hidden = project_dropped(self.up, x, self.activation, self.dropout)
        else:
            hidden = project_gated(self.gate, self.up, x, self.activation, self.dropout)
        return project(self.down, hidden)


class NormPair(nn.Module):
    """In the place of a block's norm: x ← x + after(branch(before(x)))."""

    def __init__(self, before: nn.Module, after: nn.Module) -> None:
        super().__init__()
        self.before, self.after = before, after

    def forward(self, x: Tensor) -> Tensor:
        return normalize(self.before, x)


class DistanceBias(nn.Module):
    """A learned bias on the scores for each head and each bucket of distances (Raffel et al. 2020).

    The nearest distances have a bucket each. Beyond them, buckets widen up to `reach`. Unless it is
    `causal`, half of the buckets are for the keys ahead.
    """

    buckets: Tensor

    def __init__(self, table: nn.Module, count: int, reach: int, causal: bool) -> None:
        super().__init__()
        self.table = table  # An Embedding of (count, H).
        offsets = torch.arange(-reach, reach + 1, device="cpu")
        each_way = count if causal else count // 2
        distances, exact = (-offsets).clamp(min=0) if causal else offsets.abs(), each_way // 2
        # In float32 and in this order, since the trained buckets' edges depend on the rounding.
        share = (distances.clamp(min=exact).float() / exact).log() / math.log(reach / exact)
        wide = (exact + (share * (each_way - exact)).long()).clamp(max=each_way - 1)
        buckets = distances.where(distances < exact, wide)
        buckets = buckets if causal else buckets + each_way * (offsets > 0)
        self.register_buffer("buckets", buckets, persistent=False)

    def forward(self) -> Tensor:
        """(H, 2 · reach + 1), as `softmax_attention` takes it."""
        return embed(self.table, self.buckets).t()
