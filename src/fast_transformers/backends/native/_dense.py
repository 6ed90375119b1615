"""Inference forms of the layers around attention, for float32 tensors of matching shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu

from . import _library

ACTIVATIONS = {relu: 1, gelu: 2}
FEW_ROWS = 32
_WORTH_ONEDNN = 1 << 24  # Multiplications. Below this, its set-up costs more than it saves.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, rectify: bool) -> Tensor | None:
    """x Wᵀ + bias for x (rows, in), then ReLU if asked. None where torch's own is as fast."""
    build, rows = _library.active(), x.shape[0]
    if not weight.is_contiguous():
        return None
    if rows <= FEW_ROWS:
        y = x.new_empty(rows, weight.shape[0])
        build.run("linear", x, weight, bias, y, rectify, torch.get_num_threads())
        return y
    # torch's default is MKL, which leaves AVX-512 unused on processors other than Intel's.
    if build.name == "avx512" and rows * weight.numel() >= _WORTH_ONEDNN and _has_onednn():
        bias = None if bias is None else bias.contiguous()
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return product.relu_() if rectify else product  # oneDNN's ReLU would turn NaN into 0.
    return None


def _has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def add_norm(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """LayerNorm(x + update), for two (rows, width) tensors."""
    y = x.new_empty(x.shape)
    _library.active().run("add_norm", x, update, weight, bias, y, eps, torch.get_num_threads())
    return y


class EncoderStep(NamedTuple):
    """One token through a post-norm layer with elu-linear or full attention. No size is 0."""

    x: Tensor  # (N, d_model)
    # Weight and bias of the query, key, value and output projections, both Linears and both norms.
    parameters: Sequence[Tensor]
    state: Sequence[Tensor]  # The sums S and z. Softmax does not read it.
    # Is written: the sums, or the last position of the key and value caches. Rows are contiguous.
    next_state: Sequence[Tensor]
    heads: int
    is_softmax: bool
    attention_constant: float  # Softmax's scale, or linear attention's eps.
    eps1: float
    eps2: float
    activation: int  # From ACTIVATIONS.


def encoder_step(call: EncoderStep) -> Tensor:
    """The layer's (N, d_model) output."""
    y = call.x.new_empty(call.x.shape)
    tensors = call.x, *call.parameters, *call.state, *call.next_state
    _library.active().run("encoder_step", *tensors, *call[4:], y, torch.get_num_threads())
    return y
