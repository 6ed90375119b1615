"""Softmax attention (Vaswani et al. 2017)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._layers.dense import is_plain_dropout
from .._masks.objects import MaskLike
from .._support.int8_mark import attends_in_int8
from .._support.options import whole_number
from ..events import AttentionEvent, EventDispatcher
from ..functional.checks import accumulation_dtype, fold_scale
from ..functional.softmax import softmax_weights
from .base import SoftmaxAttention
from .context import Context

__all__ = ["FullAttention"]


class ExactSoftmax(SoftmaxAttention):
    """Softmax over all allowed keys, or over those within `window()`.

    A child `distance_bias`, if it is given one, returns the table of that name.
    """

    grouped_heads = True

    def __init__(
        self,
        softmax_temp: float | None = None,
        attention_dropout: float = 0.1,
        event_dispatcher: str | EventDispatcher = "",
        *,
        softcap: float | None = None,
        sinks: bool | Tensor = False,
        alibi: bool | Tensor = False,
        n_heads: int | None = None,
    ) -> None:
        super().__init__(softmax_temp, attention_dropout, event_dispatcher)
        if softcap is not None and softcap <= 0:
            raise ValueError(f"softcap is {softcap}, but must be above 0, or None for no cap.")
        if sinks is True:
            sinks = torch.zeros(whole_number("With sinks=True, n_heads", n_heads))
        if isinstance(sinks, Tensor) and not isinstance(sinks, nn.Parameter):
            sinks = nn.Parameter(sinks.detach().clone())
        self.softcap, self.sinks, self.alibi = softcap, sinks, alibi

    def window(self) -> tuple[int, int] | None:
        """How many keys a query sees behind and ahead of itself. None is all of them."""
        return None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        options = self._score_options(q)
        # Only a type without a window shows its weights, and only to somebody who is looking.
        if options["window"] is None and (
            self.event_dispatcher._wants(AttentionEvent, self) or not is_plain_dropout(self.dropout)
        ):
            options["reweigh"] = self._drop_and_show
        elif attends_in_int8(self, q, k, v, options.get("sinks"), options.get("distance_bias")):
            options["int8"] = True
        return context.softmax_attention(
            q, k, v, scale=self._temperature(q), dropout=self._dropout_rate, **options
        )

    def attention_weights(
        self,
        queries: Tensor,
        keys: Tensor,
        attn_mask: MaskLike = None,
        key_lengths: MaskLike = None,
    ) -> Tensor:
        """The (N, H, L, S) weights, before dropout, that `forward` gives the values."""
        q, k, _ = self._inputs(queries, keys, keys)
        masks = self._masks(q, k, attn_mask, key_lengths)
        q, scale = fold_scale(q, self._temperature(q))
        options = self._score_options(q)
        if "global_tokens" in options:
            raise ValueError("The weights of global_tokens depend on the layer's positions.")
        return softmax_weights(q, k, scale=scale, **masks._asdict(), **options)

    @property
    def exact_softmax(self) -> bool:
        """Whether it is `functional.softmax_attention` with its options, and nothing more."""
        return self._has_rule() and type(self).attend is ExactSoftmax.attend

    def _score_options(self, q: Tensor) -> dict[str, Any]:
        """The functional layer's `window`, and those of its score options that are in use."""
        options: dict[str, Any] = {"window": self.window()}
        softcap, sinks, alibi = self.softcap, self.sinks, self.alibi
        if softcap is not None:
            options["softcap"] = softcap
        if sinks is not False and sinks is not None:
            options["sinks"] = sinks
        if isinstance(alibi, Tensor):
            options["alibi"] = alibi.to(q.device)
        elif alibi:
            options["alibi"] = _alibi_slopes(q)
        if (distance_bias := self._modules.get("distance_bias")) is not None:
            options["distance_bias"] = distance_bias()
        return options

    def _drop_and_show(self, weights: Tensor, lay_out: Callable[[Tensor], Tensor]) -> Tensor:
        dropped: Tensor = self.dropout(weights)
        self.event_dispatcher.dispatch(AttentionEvent(self, lay_out(dropped)))
        return dropped


class FullAttention(ExactSoftmax, name="full"):
    """y_i = Σ_j softmax_j(softmax_temp · q_i·k_j) v_j over the allowed keys: O(L · S) time.

    The L × S weights are held only while somebody listens for an AttentionEvent, or has hooked or
    replaced `dropout`.

    Args:
        softmax_temp: Multiplies the scores. None or 0 means 1/√E.
        attention_dropout: The rate at which normalised weights are dropped in training.
        event_dispatcher: A dispatcher, or the name of one.
        softcap: c: a score s becomes c · tanh(s / c).
        sinks: Learn one more score for each head, which joins the denominator and has no value.
            True starts them at 0 and needs `n_heads`; a tensor (H,) gives their first values.
        alibi: Add −slope · |i − j| to the scores. True takes the slopes of Press et al. 2022, and
            a tensor (H,) gives others.
        n_heads: H. Builders supply it.
    """


def _alibi_slopes(q: Tensor) -> Tensor:
    """2^(−8/n), 2^(−16/n) ... for the largest power of two n ≤ H; further heads lie between."""
    heads = q.shape[2]
    n = 1 << (int(heads).bit_length() - 1)
    steps = torch.arange(1, heads + 1, device=q.device).to(accumulation_dtype(q.dtype))
    return torch.exp2(torch.where(steps <= n, steps, steps - n - 0.5) * (-8 / n))
