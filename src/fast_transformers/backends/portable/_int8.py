"""The product with int8 weights. Its sums are the kernels' exact integers."""

import torch
from torch import Tensor

from ..._support.autocast import without_autocast
from .. import int8
from ..calls import Int8Linear
from ._dense import ACTIVATIONS

_EXACT_DEPTH = 1024  # Of sums that float32 holds exactly.
_OUTPUTS_AT_ONCE = 4096


def int8_linear(call: Int8Linear) -> tuple[Tensor]:
    x, x_scales = int8.rounded(int8.mixed(call.x, is_input=True), in_pairs=True)
    pieces = []
    with without_autocast(x):
        for outputs in torch.arange(call.outputs, device=x.device).split(_OUTPUTS_AT_ONCE):
            weight, scales = int8.integers(call.packed, outputs)
            slices = zip(x.split(_EXACT_DEPTH, -1), weight.split(_EXACT_DEPTH, 1), strict=True)
            sums = torch.stack([(a @ b.t()).int() for a, b in slices]).sum(0)
            pieces.append(sums.float() * x_scales * scales[:, 0])
    y = torch.cat(pieces, -1)
    y = ACTIVATIONS[call.activation](y if call.bias is None else y + call.bias.float())
    return (y.to(call.x.dtype).contiguous(),)
