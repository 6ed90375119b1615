"""Mamba's scan, token by token."""

from typing import Any

import torch
from torch import Tensor

from ..calls import SelectiveScan
from ._autograd import differentiate


def selective_scan(call: SelectiveScan) -> tuple[Tensor, Tensor]:
    batch, length, channels = call.x.shape
    h = call.x.new_zeros(batch, *call.rates.shape) if call.state is None else call.state.clone()
    rows = [call.x.new_zeros(batch, 0, channels)]
    tokens = (x.unbind(1) for x in (call.x, call.step, call.b, call.c))
    for t, x, step, b, c in zip(range(length), *tokens, strict=True):
        if call.starts is not None:
            h = h.masked_fill(call.starts[:, t, None, None], 0)
        h = (step[:, None] * call.rates).exp() * h + (step * x)[:, None] * b[..., None]
        rows.append((h * c[..., None]).sum(1, keepdim=True))
    return torch.cat(rows, 1), h.contiguous()


def selective_scan_backward(call: SelectiveScan, results: object, *wanted: Any) -> list[Tensor]:
    return differentiate(selective_scan, call, *wanted)
