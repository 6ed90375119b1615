"""How the queries of a chunk meet its own keys, under each kind of decay.

Tensors are (..., chunk length, width). No decay is ever divided by, or subtracted from, another,
so a strong one neither overflows nor costs the weak ones their digits.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad


class ChunkKeys:
    """The keys of each chunk, with no decay."""

    at_end: Tensor  # Each key, decayed to the end of its chunk.
    across: Tensor | None = None  # (..., 1 or E, 1): the decay over a whole chunk.

    def __init__(self, k: Tensor) -> None:
        self.k = self.at_end = k

    def meet(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """q_i·k_j decayed from j to i, 0 if j > i; and q decayed from the start of its chunk."""
        return (q @ self.k.mT).tril(), q


class _DecayedPerHead(ChunkKeys):
    def __init__(self, k: Tensor, log_decay: Tensor) -> None:
        positions = torch.arange(k.shape[-2], device=k.device)
        later = positions[:, None] > positions
        self.between = torch.where(later, log_decay, 0).cumsum(-2).exp()
        self.from_start = log_decay.cumsum(-2).exp()
        self.k, self.at_end = k, k * self.between[..., -1, :, None]
        self.across = self.from_start[..., -1:, :]

    def meet(self, q: Tensor) -> tuple[Tensor, Tensor]:
        return ((q @ self.k.mT) * self.between).tril(), q * self.from_start


def _pairs(runs: Tensor) -> tuple[Tensor, ...]:
    """The earlier and the later of each two neighbouring runs (..., runs, tokens, width)."""
    return torch.unflatten(runs, -3, (runs.shape[-3] // 2, 2)).unbind(-3)


class _DecayedPerChannel(ChunkKeys):
    """Runs of 1, 2, 4, ... tokens are merged in pairs, so the chunk length is a power of two.

    The later run's queries meet the earlier run's keys in a plain matrix product, once both have
    been decayed to the border between the two.
    """

    def __init__(self, k: Tensor, log_decay: Tensor) -> None:
        self.k, self.own_decay = k, log_decay.exp()
        self.merges = []  # The keys of the earlier runs, and the decay across those runs.
        k, log_decay = k.unsqueeze(-2), log_decay.unsqueeze(-2)
        while k.shape[-3] > 1:
            (early, late), (early_decay, late_decay) = _pairs(k), _pairs(log_decay)
            self.merges.append((early, early_decay.exp()))
            k, log_decay = torch.cat([early * late_decay.exp(), late], -2), early_decay + late_decay
        self.at_end, self.across = k.squeeze(-3), log_decay.squeeze(-3).exp().mT

    def meet(self, q: Tensor) -> tuple[Tensor, Tensor]:
        weights = (q * self.k).sum(-1)[..., None, None]
        q = (q * self.own_decay).unsqueeze(-2)
        for keys, decay in self.merges:
            (early, late), (upper, lower) = _pairs(q), _pairs(weights)
            lower = torch.cat([late @ keys.mT, lower], -1)
            weights = torch.cat([pad(upper, (0, upper.shape[-1])), lower], -2)
            q = torch.cat([early, late * decay], -2)
        return weights.squeeze(-3), q.squeeze(-3)


def chunk_keys(k: Tensor, log_decay: Tensor | None) -> ChunkKeys:
    if log_decay is None:
        return ChunkKeys(k)
    return (_DecayedPerHead if log_decay.shape[-1] == 1 else _DecayedPerChannel)(k, log_decay)
