"""Inference forms of the layers around attention, for float32 tensors of matching shapes."""

import torch
from torch import Tensor

from . import _library

_FEW_ROWS = 32
_WORTH_ONEDNN = 1 << 24  # Multiplications. Below this, its set-up costs more than it saves.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, rectify: bool) -> Tensor | None:
    """x Wᵀ + bias for x (rows, in), then ReLU if asked. None where torch's own is as fast."""
    build, rows = _library.active(), x.shape[0]
    if not weight.is_contiguous():
        return None
    if rows <= _FEW_ROWS:
        y = x.new_empty(rows, weight.shape[0])
        build.run("linear", x, weight, bias, y, rectify, torch.get_num_threads())
        return y
    # torch's default is MKL, which leaves AVX-512 unused on processors other than Intel's.
    if build.name == "avx512" and rows * weight.numel() >= _WORTH_ONEDNN and _has_onednn():
        bias = None if bias is None else bias.contiguous()
        y = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return y.relu_() if rectify else y  # oneDNN's own ReLU would turn NaN into 0.
    return None


def _has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def add_norm(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """LayerNorm(x + update), for two (rows, width) tensors."""
    y = x.new_empty(x.shape)
    _library.active().run("add_norm", x, update, weight, bias, y, eps, torch.get_num_threads())
    return y
