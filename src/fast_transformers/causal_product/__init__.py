"""The unnormalised core of causal linear attention, with heads before length."""

from typing import Any

import torch
from torch import Tensor

from .._operators.batched import one_gradient_at_a_time
from ..functional import linear_attention
from ..functional.layout import Layout


def _scan(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # As samples with one head each, contiguous inputs and the output need no transposing.
    folded = (x.flatten(0, 1).unsqueeze(2) for x in (q, k, v))
    y: Tensor = linear_attention(*folded, causal=True, feature_map=None, normalize=False)
    return y.view(v.shape)


class CausalDotProduct(torch.autograd.Function):
    """`apply(Q, K, V)` gives Σ_{j≤i} (q_i·k_j) v_j. Q and K are (N,H,L,E); V and it (N,H,L,D)."""

    @staticmethod
    def forward(ctx: Any, Q: Tensor, K: Tensor, V: Tensor) -> Tensor:
        Layout().floats("NHLE", Q=Q, K=K).floats("NHLD", V=V)
        ctx.save_for_backward(Q, K, V)
        # Autograd would forbid in-place changes to an output that it knows to be a view.
        return _scan(Q, K, V).detach()

    @staticmethod
    @one_gradient_at_a_time
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (x.to(grad.dtype) for x in ctx.saved_tensors)  # Autocast may have cast them.
        grad_q = _scan(grad, v, k)
        # A key or value hears from the later queries: the same scan, run backwards.
        q, k, v, grad = (x.flip(2) for x in (q, k, v, grad))
        return grad_q, _scan(v, grad, q).flip(2), _scan(k, q, grad).flip(2)


causal_dot_product = CausalDotProduct.apply
