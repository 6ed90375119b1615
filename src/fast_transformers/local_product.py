"""Products within a sliding window. Slot p of query i is key j = i − c // 2 + p."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ._operators.batched import one_gradient_at_a_time
from .functional.layout import Layout, check_range
from .functional.slot_products import Band, dot_gradients, gather_gradients

_BLOCKED = -1e24


class LocalDotProduct(torch.autograd.Function):
    """`apply(Q, K, mask, key_lengths, c)` gives (N,H,L,c): q_i·k_j + mask_ij.

    Q is (N,H,L,E), K (N,H,S,E), mask additive (L,S) and key_lengths (N,). A slot outside
    0 ≤ j < length holds −1e24, or the lowest float16. The mask gets no gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, Q: Tensor, K: Tensor, mask: Tensor, key_lengths: Tensor, c: int
    ) -> Tensor:
        sizes = Layout().floats("NHLE", Q=Q).floats("NHSE", K=K).floats("LS", mask=mask)
        sizes.integers("N", key_lengths=key_lengths)
        check_range("key_lengths", key_lengths, sizes["S"])
        if not isinstance(c, Integral) or c < 1:
            raise ValueError(f"The local context must be an integer of at least 1, got {c!r}.")
        ctx.band = Band(sizes["L"], sizes["S"], int(c))
        keys = ctx.band.keys(Q.device)
        ctx.blocked = (keys < 0) | (keys >= key_lengths[:, None, None, None])
        ctx.save_for_backward(Q, K, key_lengths)

        scores: Tensor = ctx.band.dot(Q, K)
        if sizes["S"]:
            scores += mask.gather(1, keys.clamp_(0, sizes["S"] - 1))
        return scores.masked_fill_(ctx.blocked, max(_BLOCKED, torch.finfo(scores.dtype).min))

    @staticmethod
    @one_gradient_at_a_time
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        Q, K, key_lengths = ctx.saved_tensors
        padding = torch.arange(K.shape[2], device=K.device) >= key_lengths[:, None]
        K = K.masked_fill(padding[:, None, :, None], 0)  # It may hold NaN.
        return *dot_gradients(ctx.band, Q, K, grad.masked_fill(ctx.blocked, 0)), None, None, None


class LocalWeightedAverage(torch.autograd.Function):
    """`apply(A, V)` gives (N,H,L,D): Σ_p A_ip v_j over 0 ≤ j < S. A is (N,H,L,c), V (N,H,S,D)."""

    @staticmethod
    def forward(ctx: Any, A: Tensor, V: Tensor) -> Tensor:
        sizes = Layout().floats("NHLc", A=A).floats("NHSD", V=V)
        if not sizes["c"]:
            raise ValueError(f"A must have at least one slot per query, got {tuple(A.shape)}.")
        ctx.band = band = Band(sizes["L"], sizes["S"], sizes["c"])
        ctx.save_for_backward(A, V)
        return band.gather(A, V)

    @staticmethod
    @one_gradient_at_a_time
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        A, V = ctx.saved_tensors
        return gather_gradients(ctx.band, A, V, grad)


local_dot_product = LocalDotProduct.apply
local_weighted_average = LocalWeightedAverage.apply
