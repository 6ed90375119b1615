"""The Attention Free Transformer (Zhai et al. 2021). Queries, keys and values are equally wide."""

from typing import Any

import torch
from torch import Tensor, nn

from .._masks.objects import MaskLike
from .._masks.resolving import allows_everything, is_triangular, resolve_masks
from .._support.options import whole_number
from .._support.values import require
from ..events import EventDispatcher
from ..functional.aft import aft_full, aft_simple
from .base import InnerAttention

_UNKNOWN_FORMULA = (
    "These AFT weights do not say which formula they were trained with. Build the model with "
    "aft_legacy=True if they come from Idiap's library, and else with aft_legacy=False."
)
_PAPER = "paper_formula"


class _TwoFormulas(InnerAttention):
    """A state_dict says which formula its weights are for.

    For the paper's it has one more key, which every file format keeps. For the original's it has
    the original's keys, and a note in torch's metadata.
    """

    grouped_heads = True
    aft_legacy: bool | None
    #: Weights were loaded that do not say, and `aft_legacy` does not either.
    formula_is_unknown = False

    def __init__(self, event_dispatcher: str | EventDispatcher, aft_legacy: bool | None) -> None:
        super().__init__(event_dispatcher)
        self.aft_legacy = aft_legacy

    def _upgrade(self) -> None:
        vars(self).setdefault("aft_legacy", True)  # Idiap's library pickled it.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.aft_legacy and hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["aft_legacy"] = True
        elif self.aft_legacy is False or (self.aft_legacy is None and not self.formula_is_unknown):
            destination[prefix + _PAPER] = torch.ones(1)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any
    ) -> None:
        is_paper, errors = state_dict.pop(prefix + _PAPER, None) is not None, args[-1]
        saved = False if is_paper else local_metadata.get("aft_legacy")
        if saved is None and self.aft_legacy is None and prefix + "u" in state_dict:
            return errors.append(_UNKNOWN_FORMULA)  # type: ignore[no-any-return]
        if saved is not None and self.aft_legacy not in (None, saved):
            return errors.append(f"These AFT weights are for aft_legacy={saved}, unlike the model.")  # type: ignore[no-any-return]
        self.aft_legacy = self.aft_legacy if saved is None else saved
        self.formula_is_unknown = saved is None and not self._parameters
        return super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)


class AFTFullAttention(_TwoFormulas, name="aft-full"):
    """In each channel, y_i = σ(q_i) Σ_j softmax_j(k_j + w_ij) v_j, with a learned bias w = u vᵀ.

    Args:
        max_sequence_length: The most queries or keys that a call may have.
        aft_parameterization: The rank of w.
        event_dispatcher: A dispatcher, or the name of one.
        aft_legacy: Use k_j · w_ij, as checkpoints of Idiap's library were trained to. None takes
            the formula that a loaded state_dict states, or else the paper's.
    """

    def __init__(
        self,
        max_sequence_length: int = 1024,
        aft_parameterization: int = 64,
        event_dispatcher: str | EventDispatcher = "",
        *,
        aft_legacy: bool | None = None,
    ) -> None:
        super().__init__(event_dispatcher, aft_legacy)
        self.max_sequence_length = whole_number("max_sequence_length", max_sequence_length)
        self.aft_parameterization = whole_number("aft_parameterization", aft_parameterization)
        shape = self.max_sequence_length, self.aft_parameterization
        self.u = nn.Parameter(torch.empty(shape))
        self.v = nn.Parameter(torch.empty(shape))
        self.reset_parameters()

    def _upgrade(self) -> None:
        if "aft_legacy" not in vars(self):
            super()._upgrade()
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
        return aft_full(
            queries, keys, values, factors, legacy=bool(self.aft_legacy), **masks._asdict()
        )


class AFTSimpleAttention(_TwoFormulas, name="aft-simple"):
    """In each channel, y_i = σ(q_i) Σ_j softmax_j(k_j) v_j, over all keys or over j ≤ i: O(L).

    Args:
        event_dispatcher: A dispatcher, or the name of one.
        aft_legacy: Under a causal mask, divide term j by the sum up to j instead of that up to i,
            as checkpoints of Idiap's library were trained to. None takes
            the formula that a loaded state_dict states, or else the paper's.
    """

    def __init__(
        self, event_dispatcher: str | EventDispatcher = "", *, aft_legacy: bool | None = None
    ) -> None:
        super().__init__(event_dispatcher, aft_legacy)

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
        if causal and self.formula_is_unknown and self.aft_legacy is None:
            raise ValueError(_UNKNOWN_FORMULA)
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
            legacy=bool(self.aft_legacy),
        )
