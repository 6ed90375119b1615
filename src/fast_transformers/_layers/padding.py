"""Padded rows that do no harm."""

import torch
from torch import Tensor

from .._masks.lengths import padding_and_bias, pads_nothing
from .._masks.objects import MaskLike
from .._support.values import MaskError
from ..functional.padding import is_tame, tamed


def with_tame_padding(sequence: Tensor, lengths: MaskLike) -> Tensor:
    """An (N, L, ...) sequence whose padded rows can be computed on without harm to gradients.

    A row of NaN gives NaN gradients to all that it reads, even if no loss depends on it.
    """
    if not torch.is_grad_enabled() or pads_nothing(lengths, sequence):
        return sequence
    try:
        real = padding_and_bias(lengths, sequence, "query_lengths")[0]
    except MaskError:  # It is for those who need the mask to complain.
        return sequence
    return sequence if real is None or is_tame(sequence) else tamed(sequence, real)
