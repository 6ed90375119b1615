"""The product with int8 weights. Its sums are the kernels' exact integers."""

from typing import Any

import torch
from torch import Tensor

from ..._support.autocast import without_autocast
from ..._support.torch_internals.tensors import recorded
from ..._support.torch_internals.tracing import is_exporting, needs_plain_torch
from .. import int8
from ..calls import Int8Linear
from ._dense import ACTIVATIONS

_EXACT_DEPTH = 1024  # Of sums that float32 holds exactly.
_OUTPUTS_AT_ONCE = 4096


def int8_linear(call: Int8Linear) -> tuple[Tensor]:
    table = call.x.reshape(-1, call.x.shape[-1])
    mixed, along_centre = int8.mixed(table.detach(), call.packed)
    x, x_scales, owners = int8.split_rows(mixed, int8.fewest_steps(call.packed))
    rows = table.shape[0]
    # Rounding has no derivative. Whoever differentiates this code gets that of the float product.
    is_followed = recorded(call.x) or (needs_plain_torch() and not is_exporting())
    pieces = []
    with without_autocast(x):
        for outputs in torch.arange(call.outputs, device=x.device).split(_OUTPUTS_AT_ONCE):
            weight, scales, shares = int8.integers(call.packed, outputs)
            slices = zip(x.split(_EXACT_DEPTH, -1), weight.split(_EXACT_DEPTH, 1), strict=True)
            sums = torch.stack([(a @ b.t()).int() for a, b in slices]).sum(0)
            products = sums.float() * x_scales * scales[:, 0]
            first = products[:rows] + along_centre * shares[:, 0]
            pieces.append(first.index_add(0, owners, products[rows:]))
            if is_followed:
                zeros = int8.padded(table - table.detach())
                floats = int8.unmixed(weight, scales, shares, call.packed)
                pieces[-1] = pieces[-1] + zeros @ floats.t()
    y = torch.cat(pieces, -1).view(*call.x.shape[:-1], call.outputs)
    y = ACTIVATIONS[call.activation](y if call.bias is None else y + call.bias.float())
    return (y.to(call.x.dtype).contiguous(),)


def _multiply_back(call: Int8Linear, gradient: Tensor) -> Tensor:
    table = gradient.reshape(-1, call.outputs)
    rows, groups = table.shape[0], table.split(int8.GRADIENT_GROUP, 1)
    sums = along_centre = table.new_zeros((), dtype=torch.float32)
    numbers = torch.arange(call.outputs, device=table.device).split(int8.GRADIENT_GROUP)
    with without_autocast(table):
        for outputs, part in zip(numbers, groups, strict=True):
            weight, scales, shares = int8.integers(call.packed, outputs)
            scaled = int8.padded(part * scales[:, 0])
            whole, row_scales, owners = int8.split_rows(scaled, int8.GRADIENT_STEPS)
            products = (whole[:, : len(weight)] @ weight) * row_scales
            sums = (sums + products[:rows]).index_add(0, owners, products[rows:])
            along_centre = along_centre + int8.ordered_dot(*map(int8.padded, (part, shares[:, 0])))
    found = int8.unmixed(sums, 1.0, along_centre, call.packed)[:, : call.x.shape[-1]]
    return found.to(call.x.dtype).contiguous().view(call.x.shape)


def int8_linear_backward(call: Int8Linear, results: object, *wanted: Any) -> list[Tensor]:
    return call.gradients(_multiply_back, *wanted)
