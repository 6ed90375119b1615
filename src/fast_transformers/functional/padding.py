"""Keeping padding out of arithmetic that the operators do not do."""

import torch
from torch import Tensor

from .._support.torch_internals.tensors import ordinary


def without_padding(sequence: Tensor, real: Tensor | None) -> Tensor:
    """An (N, L, ...) sequence with zeros at padded positions, so that NaN there goes nowhere."""
    if real is None:
        return sequence
    return torch.where(real[(..., *[None] * (sequence.dim() - 2))], sequence, 0)


def _limit(dtype: torch.dtype) -> float:
    """Below this, sums of products of two numbers stay finite."""
    return 2.0**12 if dtype == torch.float16 else 2.0**32


def is_tame(sequence: Tensor) -> bool:
    """Whether it is cheap to see that `tamed` would change nothing."""
    if not ordinary(sequence):
        return False
    if not sequence.numel():
        return True
    low, high = sequence.detach().aminmax()
    return -_limit(sequence.dtype) < low.item() and high.item() < _limit(sequence.dtype)


def tamed(sequence: Tensor, real: Tensor | None) -> Tensor:
    """An (N, L, ...) sequence with zeros for those padded entries that are NaN or enormous."""
    if real is None:
        return sequence
    moderate = sequence.detach().abs() < _limit(sequence.dtype)
    return sequence.where(moderate | real[(..., *[None] * (sequence.dim() - 2))], 0)


def padding_first(real: Tensor) -> Tensor:
    """(N, L): the permutation that moves padding to the front, and keeps the rest in order."""
    return real.to(torch.uint8).argsort(dim=1, stable=True)


def spanned(real: Tensor) -> Tensor:
    """(N, L): True from each row's first real token to its last."""
    seen = real.long().cumsum(1)
    return (seen > 0) & (real | (seen < seen[:, -1:]))
