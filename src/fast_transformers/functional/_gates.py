"""The decays of the gated attention types, as logarithms."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ._checks import accumulation_dtype


def retention_log_decay(keys: Tensor) -> Tensor:
    """(N, L, H) for keys (N, L, H, E): head h keeps 1 − 2^(−5 − h) of its state at each step."""
    heads = torch.arange(keys.shape[2], dtype=accumulation_dtype(keys.dtype), device=keys.device)
    return torch.log(1 - 2.0 ** (-5 - heads)).expand(keys.shape[:3])


def gate_log_decay(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """log σ(logits)^(1/temperature), in at least float32, since decays compound."""
    return logsigmoid(logits.to(accumulation_dtype(logits.dtype))) / temperature
