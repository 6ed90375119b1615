"""Products with the keys that `topk` lists for each query, or for each group of queries.

Q is (N,H,L,E), K (N,H,S,E), V (N,H,S,D) and W (N,H,L,k). In the clustered calls topk is (N,H,C,k)
and groups (N,H,L); a query whose group is outside 0..C−1 gets zeros. Their counts and lengths are
not needed, and not read.
"""

from typing import Any

import torch
from torch import Tensor

from ._operators.batched import one_gradient_at_a_time
from .functional.groups import group_sizes
from .functional.layout import Layout, check_range
from .functional.slot_products import Listed, dot_gradients, gather_gradients


def _slots(sizes: Layout, topk: Tensor, groups: Tensor | None) -> Listed:
    sizes.integers("NHLk" if groups is None else "NHCk", topk=topk).integers("NHL", groups=groups)
    # An empty group's row is never read, and may hold anything.
    read = topk if groups is None else topk[group_sizes(groups, sizes["C"]) > 0]
    check_range("topk", read, sizes["S"] - 1)
    return Listed(sizes["S"], topk, groups)


def _dot(ctx: Any, Q: Tensor, K: Tensor, topk: Tensor, groups: Tensor | None = None) -> Tensor:
    slots = _slots(Layout().floats("NHLE", Q=Q).floats("NHSE", K=K), topk, groups)
    ctx.save_for_backward(Q, K, topk, groups)
    return slots.dot(Q, K)


def _dot_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    Q, K, topk, groups = ctx.saved_tensors
    return dot_gradients(Listed(K.shape[2], topk, groups), Q, K, grad)


def _average(ctx: Any, W: Tensor, V: Tensor, topk: Tensor, groups: Tensor | None = None) -> Tensor:
    slots = _slots(Layout().floats("NHLk", W=W).floats("NHSD", V=V), topk, groups)
    ctx.save_for_backward(W, V, topk, groups)
    return slots.gather(W, V)


def _average_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    W, V, topk, groups = ctx.saved_tensors
    return gather_gradients(Listed(V.shape[2], topk, groups), W, V, grad)


class SparseDotProduct(torch.autograd.Function):
    """`apply(Q, K, topk)` gives (N,H,L,k): q_i·k_{topk[i,p]}, with topk (N,H,L,k)."""

    @staticmethod
    def forward(ctx: Any, Q: Tensor, K: Tensor, topk: Tensor) -> Tensor:
        return _dot(ctx, Q, K, topk)

    @staticmethod
    @one_gradient_at_a_time
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_dot_backward(ctx, grad), None


class SparseWeightedAverage(torch.autograd.Function):
    """`apply(W, V, topk)` gives (N,H,L,D): Σ_p W_ip v_{topk[i,p]}, with topk (N,H,L,k)."""

    @staticmethod
    def forward(ctx: Any, W: Tensor, V: Tensor, topk: Tensor) -> Tensor:
        return _average(ctx, W, V, topk)

    @staticmethod
    @one_gradient_at_a_time
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_average_backward(ctx, grad), None


class ClusteredSparseDotProduct(torch.autograd.Function):
    """`apply(Q, K, topk, groups, counts, lengths)` gives (N,H,L,k): q_i·k_{topk[groups_i,p]}."""

    @staticmethod
    def forward(
        ctx: Any,
        Q: Tensor,
        K: Tensor,
        topk: Tensor,
        groups: Tensor,
        counts: Tensor,
        lengths: Tensor,
    ) -> Tensor:
        return _dot(ctx, Q, K, topk, groups)

    @staticmethod
    @one_gradient_at_a_time
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_dot_backward(ctx, grad), None, None, None, None


class ClusteredSparseWeightedAverage(torch.autograd.Function):
    """`apply(W, V, topk, groups, counts)` gives (N,H,L,D): Σ_p W_ip v_{topk[groups_i,p]}."""

    @staticmethod
    def forward(
        ctx: Any, W: Tensor, V: Tensor, topk: Tensor, groups: Tensor, counts: Tensor
    ) -> Tensor:
        return _average(ctx, W, V, topk, groups)

    @staticmethod
    @one_gradient_at_a_time
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_average_backward(ctx, grad), None, None, None


sparse_dot_product = SparseDotProduct.apply
sparse_weighted_average = SparseWeightedAverage.apply
clustered_sparse_dot_product = ClusteredSparseDotProduct.apply
clustered_sparse_weighted_average = ClusteredSparseWeightedAverage.apply
