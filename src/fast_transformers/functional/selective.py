"""Mamba's selective scan (Gu and Dao 2023)."""

from torch import Tensor

from .. import _operators
from ..backends import calls
from .checks import BOOL, accumulation_dtype, check_shape, check_tensor
from .layout import Layout


def selective_scan(
    x: Tensor,
    step: Tensor,
    rates: Tensor,
    b: Tensor,
    c: Tensor,
    state: Tensor | None = None,
    starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """h_t = exp(step_t · rates) · h_{t−1} + step_t · x_t · b_t, and y_t = h_t · c_t.

    Args:
        x: (N,L,C).
        step: (N,L,C). Its products with the rates must be below 88.
        rates: (C,S).
        b: (N,L,S).
        c: (N,L,S).
        state: (N,C,S): h before the first token.
        starts: Bool (N,L): the tokens before which h is zero.

    Returns:
        y (N,L,C) and the last h, in at least float32.
    """
    layout = Layout().floats("NLC", x=x, step=step).floats("CS", rates=rates)
    layout.floats("NLS", b=b, c=c).floats("NCS", state=state)
    if starts is not None:
        check_tensor("starts", starts, BOOL, x, "x")
        check_shape("starts", starts, "(N, L)", tuple(x.shape[:2]))
    wide = accumulation_dtype(x.dtype)
    x, step, rates, b, c = (t.to(wide) for t in (x, step, rates.T, b, c))
    state = None if state is None else state.mT.to(wide)
    y, last = _operators.selective_scan(calls.SelectiveScan(x, step, rates, b, c, state, starts))
    return y, last.mT
