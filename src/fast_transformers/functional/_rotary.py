"""Rotary positions (Su et al. 2021)."""

import torch
from torch import Tensor

from ._checks import accumulation_dtype

_BASE = 10_000.0


def token_positions(sequence: Tensor, real: Tensor | None) -> Tensor:
    """Int64 (N or 1, L): how many real tokens precede each one of an (N, L, ...) sequence."""
    if real is None:
        return torch.arange(sequence.shape[1], device=sequence.device)[None]
    counted = real.long()
    return counted.cumsum(1) - counted


def rotate(positions: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Turn channels (c, c + E/2) of each (..., H, E) tensor by position · 10000^(−2c/E)."""
    half = tensors[0].shape[-1] // 2
    dtype = accumulation_dtype(tensors[0].dtype)
    frequencies = _BASE ** (torch.arange(half, dtype=dtype, device=positions.device) / -half)
    angles = positions[..., None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    rotated = []
    for x in tensors:
        a, b = x[..., :half], x[..., half:]
        rotated.append(torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1).to(x.dtype))
    return rotated
