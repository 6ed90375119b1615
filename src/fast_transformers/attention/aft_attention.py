"""The Attention Free Transformer (Zhai et al. 2021). Queries, keys and values are equally wide."""

import torch
from torch import Tensor, nn

from .._layers.masks import MaskLike, allows_everything, is_triangular, resolve_masks
from .._support.mask_values import require
from .._support.options import whole_number
from ..events import EventDispatcher
from ..functional.aft import aft_full, aft_simple
from .base import InnerAttention


class AFTFullAttention(InnerAttention, name="aft-full"):
    """In each channel, y_i = σ(q_i) Σ_j softmax_j(k_j + w_ij) v_j, with a learned bias w = u vᵀ.

    Args:
        max_sequence_length: The most queries or keys that a call may have.
        aft_parameterization: The rank of w.
        event_dispatcher: A dispatcher, or the name of one.
        aft_legacy: Use k_j · w_ij, as checkpoints of Idiap's library were trained to.
    """

    grouped_heads = True

    def __init__(
        self,
        max_sequence_length: int = 1024,
        aft_parameterization: int = 64,
        event_dispatcher: str | EventDispatcher = "",
        *,
        aft_legacy: bool = False,
    ) -> None:
        super().__init__(event_dispatcher)
        self.max_sequence_length = whole_number("max_sequence_length", max_sequence_length)
        self.aft_parameterization = whole_number("aft_parameterization", aft_parameterization)
        self.aft_legacy = aft_legacy
        shape = self.max_sequence_length, self.aft_parameterization
        self.u = nn.Parameter(torch.empty(shape))
        self.v = nn.Parameter(torch.empty(shape))
        self.reset_parameters()

    def _upgrade(self) -> None:
        if "aft_legacy" not in vars(self):  # Idiap's library pickled it.
            self.aft_legacy = True
            self.max_sequence_length, self.aft_parameterization = self.u.shape

    def reset_parameters(self) -> None:
        """Start from a bias near zero."""
        nn.init.normal_(self.u, std=0.01)
        nn.init.normal_(self.v, std=0.01)

    def forward(  # type: ignore[override]
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: MaskLike = None,
        query_lengths: MaskLike = None,
        key_lengths: MaskLike = None,
    ) -> Tensor:
        """Queries (N, L, H, D), and keys and values (N, S, H, D), give (N, L, H, D)."""
        queries, keys, values = self._inputs(queries, keys, values, query_lengths)
        masks = resolve_masks(queries, keys, attn_mask, key_lengths)
        n_queries, n_keys = queries.shape[1], keys.shape[1]
        if n_queries > len(self.u) or n_keys > len(self.v):
            raise ValueError(
                f"There are {n_queries} queries and {n_keys} keys, but max_sequence_length is "
                f"{self.max_sequence_length}. Build with a larger one, or use aft-simple."
            )
        factors = self.u[:n_queries], self.v[:n_keys]
        return aft_full(queries, keys, values, factors, legacy=self.aft_legacy, **masks._asdict())


class AFTSimpleAttention(InnerAttention, name="aft-simple"):
    """In each channel, y_i = σ(q_i) Σ_j softmax_j(k_j) v_j, over all keys or over j ≤ i: O(L).

    Args:
        event_dispatcher: A dispatcher, or the name of one.
        aft_legacy: Under a causal mask, divide term j by the sum up to j instead of that up to i,
            as checkpoints of Idiap's library were trained to.
    """

    grouped_heads = True

    def __init__(
        self, event_dispatcher: str | EventDispatcher = "", *, aft_legacy: bool = False
    ) -> None:
        super().__init__(event_dispatcher)
        self.aft_legacy = aft_legacy

    def _upgrade(self) -> None:
        vars(self).setdefault("aft_legacy", True)  # Idiap's library pickled it.

    def forward(  # type: ignore[override]
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: MaskLike = None,
        query_lengths: MaskLike = None,
        key_lengths: MaskLike = None,
    ) -> Tensor:
        """Queries (N, L, H, D), and keys and values (N, S, H, D), give (N, L, H, D)."""
        queries, keys, values = self._inputs(queries, keys, values, query_lengths)
        causal = is_triangular(attn_mask)
        if not causal:
            require(
                allows_everything(attn_mask, self),
                "attn_mask is neither all True nor lower triangular, and aft-simple can apply no "
                "other. For padding, use length_mask; aft-full takes any mask.",
            )
        _, key_mask, bias = resolve_masks(
            queries, keys, attn_mask if causal else None, key_lengths, causal=causal, attention=self
        )
        bias = None if bias is None else bias[:, 0, 0]
        return aft_simple(
            queries,
            keys,
            values,
            causal=causal,
            key_mask=key_mask,
            bias=bias,
            legacy=self.aft_legacy,
        )
