"""Keeping padding out of arithmetic that the operators do not do."""

import torch
from torch import Tensor


def without_padding(sequence: Tensor, real: Tensor | None) -> Tensor:
    """An (N, L, ...) sequence with zeros at padded positions, so that NaN there goes nowhere."""
    if real is None:
        return sequence
    return torch.where(real[(..., *[None] * (sequence.dim() - 2))], sequence, 0)
