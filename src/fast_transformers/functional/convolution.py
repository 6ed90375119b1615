"""The short causal convolution in front of today's linear attentions."""

from typing import Any

import torch
from torch import Tensor

from .. import _operators
from ..backends import calls, portable
from . import checks


def short_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    silu: bool = False,
    key_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """y_t = Σ_j weight[:, j] x_{t−K+1+j} + bias over the real tokens, then SiLU if asked.

    Args:
        x: (N,L,C).
        weight: (C,K), in any float dtype. Sums are at least float32.
        bias: (C,).
        silu: Whether to apply SiLU.
        key_mask: Bool (N,L), True for a real token. Padding is passed over, and gives zeros.
        cu_seqlens: Int boundaries [0, ..., L] of sequences packed along L, with N = 1. Each starts
            from zeros, and none has a state.
        state: (N,K−1,C): the inputs before the first. It is not modified.
        return_state: Also return the last K − 1 real inputs.

    Returns:
        y (N,L,C), contiguous and in the dtype of x; or (y, state).
    """
    _check_sizes(x, weight)
    checks.check_flags(silu=silu, return_state=return_state)
    (batch, _, channels), reach = x.shape, weight.shape[1] - 1
    if bias is not None:
        checks.check_tensor("bias", bias, checks.FLOATS, x, "x")
        checks.check_shape("bias", bias, "(C,)", (channels,))
    if state is not None:
        checks.check_tensor("state", state, checks.FLOATS, x, "x")
        checks.check_shape("state", state, "(N, K − 1, C)", (batch, reach, channels))
    if cu_seqlens is not None and (state is not None or return_state):
        raise ValueError(
            "cu_seqlens is given, but packed sequences have no state. Pass them as a padded batch."
        )
    call = calls.Convolution(
        x=x,
        weight=_no_wider(weight, x),
        bias=None if bias is None else _no_wider(bias, x),
        state=state if state is None or state.dtype == x.dtype else state.to(x.dtype),
        key_mask=checks.checked_key_mask(key_mask, x),
        cu_seqlens=checks.checked_cu_seqlens(cu_seqlens, x, x),
        silu=bool(silu),
        return_state=bool(return_state),
    )
    # Only a CPU has a kernel. Elsewhere a compiler can make one, if it sees the plain form.
    fusable = not x.is_cpu and torch.compiler.is_compiling()
    y, state = portable.convolution(call) if fusable else _operators.convolution(call)
    return (y, state) if return_state else y


def _check_sizes(x: Tensor, weight: Tensor) -> None:
    checks.check_tensor("x", x, checks.FLOATS, None)
    checks.check_tensor("weight", weight, checks.FLOATS, x, "x")
    if x.dim() != 3:
        raise ValueError(f"x is {tuple(x.shape)}, but must be 3-D: (batch, length, channels).")
    if weight.dim() != 2 or weight.shape[0] != x.shape[2] or weight.shape[1] == 0:
        raise ValueError(
            f"weight is {tuple(weight.shape)}, but must be (C, K) with the {x.shape[2]} channels "
            "of x and at least one tap. For the weight of a Conv1d, pass weight[:, 0]."
        )


def _no_wider(parameter: Tensor, x: Tensor) -> Tensor:
    """Float64 only beside float64, since the kernels cannot read it."""
    is_wider = parameter.dtype == torch.float64 and x.dtype != torch.float64
    return parameter.float() if is_wider else parameter
