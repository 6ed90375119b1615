"""Attention through a state of fixed size. A type states its rule once, as `_scan`."""

from typing import Any, TypeAlias

from torch import Tensor

from ..functional import linear_attention
from ._base import InnerAttention
from ._masks import MaskLike, resolve_masks

State: TypeAlias = list[Tensor]


class CausalScan(InnerAttention):
    """A causal rule that serves whole sequences, prompts and single steps alike."""

    always_causal = True
    grouped_heads = True

    def _scan(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        key_mask: Tensor | None,
        state: State | None = None,
        inputs: Tensor | None = None,
        keep_state: bool = False,
    ) -> tuple[Tensor, State]:
        """The (N, L, H, D) output and, if `keep_state`, the state after the last token."""
        raise NotImplementedError


class ParallelScan(CausalScan):
    """A causal rule on whole sequences."""

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: MaskLike = None,
        query_lengths: MaskLike = None,
        key_lengths: MaskLike = None,
        *,
        inputs: Tensor | None = None,
    ) -> Tensor:
        """Queries (N, L, H, E), keys (N, S, H, E) and values (N, S, H, D) give (N, L, H, D).

        attn_mask is lower triangular or None. Types with gates need `inputs` (N, L, d_model).
        """
        masks = resolve_masks(queries, keys, attn_mask, key_lengths, causal=True)
        return self._scan(queries, keys, values, masks.key_mask, inputs=inputs)[0]


def linear_scan(
    q: Tensor, k: Tensor, v: Tensor, state: State | None, keep_state: bool, **options: Any
) -> tuple[Tensor, State]:
    """`linear_attention` in the form that `_scan` returns."""
    if not keep_state:
        return linear_attention(q, k, v, state=state, return_state=False, **options), []
    output, sums = linear_attention(q, k, v, state=state, return_state=True, **options)
    return output, list(sums)
