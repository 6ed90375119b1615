"""The scan on long, padded and packed input, each beside the plain case that it should equal."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from works import E, H, L, Row, Work, qkv_inputs, random, work_of


def _causal_linear(*qkv: Tensor, **options: Any) -> Any:
    attend = import_module("fast_transformers.functional").linear_attention
    return attend(*qkv, causal=True, **options)


def long(length: int, *, exact: bool) -> Work:
    shape = 1, 1 if exact else length, 2, E  # There is no result to compare.
    # One draw serves all three, as a million tokens take longer to draw than to train on.
    x = random(shape)[0]
    return work_of(_causal_linear, [x, x.flip(1), x.flip(3)], train=True)


def ragged(*, packed: bool, exact: bool) -> Work:
    """Training on 16 sequences of 64 to 1,024 tokens. Padding has no gradient."""
    lengths = torch.arange(1, 17) * 64
    real = torch.arange(1024) < lengths[:, None]
    tensors = random(*4 * [(16, 1024, H, E)])
    options = {"key_mask": real}
    if packed:
        tensors = [x[real][None] for x in tensors]
        options = {"cu_seqlens": torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])}
    else:
        tensors[3][~real] = 0
    qkv = [x.requires_grad_() for x in tensors[:3]]

    def train() -> list[Tensor]:
        gradients = torch.autograd.grad(_causal_linear(*qkv, **options), qkv, tensors[3])
        return [x[0] if packed else x[real] for x in gradients] if exact else list(gradients)

    return train


def packed(length: int, *, exact: bool) -> Work:
    cu_seqlens = torch.tensor([*range(0, L, length), L])
    return work_of(partial(_causal_linear, cu_seqlens=cu_seqlens), qkv_inputs(), train=True)


ROWS = [
    Row(
        "causal-linear, train on a million tokens",
        partial(long, 1_000_000),
        {"ours, 100,000 tokens": partial(long, 100_000)},
        same_result=False,
    ),
    Row(
        "causal-linear, train on a padded batch",
        partial(ragged, packed=False),
        {"ours, packed": partial(ragged, packed=True)},
    ),
    Row(
        "causal-linear, train on sequences of 37",
        partial(packed, 37),
        {"ours, one sequence": partial(packed, L)},
        same_result=False,
    ),
]
