"""Where an attention's rule runs. This one is a whole sequence; others step, or span ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import functional
from .._masks.resolving import Masks
from .._support.autocast import without_autocast
from .._support.torch_internals.tensors import recorded
from ..feature_maps.base import FeatureMap, is_plain_elu
from ..functional.checks import accumulation_dtype, autocast_inputs, fold_scale
from ..functional.convolution import short_convolution
from ..functional.global_tokens import first_tokens, merged
from ..functional.padding import without_padding
from ..functional.rotary import token_positions
from ..functional.softmax import gathered_attention, softmax_weights
from ..functional.weights import weighted_values

#: Given (N, H, L, S) weights and a function that lays them out for listeners, the weights to use.
Reweigh = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]
#: Given (N, L) distances and a tensor with rotary positions, that tensor moved on by them.
Rotate = Callable[[Tensor, Tensor], list[Tensor]]


class Context:
    """The ways in which `InnerAttention.attend` may mix tokens.

    The methods are those of `fast_transformers.functional`, without the arguments that depend on
    the call: masks, packing, states and the process group. A rule that mixes tokens only through
    them is right in all of those cases.
    """

    _is_step = False

    def __init__(
        self,
        masks: Masks,
        inputs: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        rotate_again: Rotate | None = None,
    ) -> None:
        self._masks, self._inputs, self._cu_seqlens = masks, inputs, cu_seqlens
        self._rotate_again = rotate_again

    @property
    def inputs(self) -> Tensor:
        """The layer's input, (N, L, d_model), with zeros for padding. Set `needs_input` first."""
        if self._inputs is None:
            raise ValueError("context.inputs is only for types that set needs_input = True.")
        return without_padding(self._inputs, self._masks.key_mask)

    def softmax_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: Tensor | float | None = None,
        global_tokens: int = 0,
        **options: Any,
    ) -> Tensor:
        """Takes `window`, `scale`, `dropout`, `softcap`, `sinks`, `alibi` and `blocks`.

        With a window, the first `global_tokens` stay visible, as in LocalAttention.
        """
        q, scale = fold_scale(q, scale)
        is_asked = options.pop("int8", False)
        if is_asked and not (self._steps_on_floats() or recorded(q, self._masks.mask)):
            options["int8"] = True
        if global_tokens:
            if options.get("window") is None or options.get("alibi") is not None:
                raise ValueError("global_tokens needs a window, and cannot go with alibi.")
            return self._with_global_tokens(q, k, v, global_tokens, scale=scale, **options)
        return self._softmax(q, k, v, scale=scale, **options)

    def _steps_on_floats(self) -> bool:
        """In int8, such a step would round a whole cache for one query."""
        return self._is_step

    def linear_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        feature_map: FeatureMap | str | None = "elu",
        **options: Any,
    ) -> Tensor:
        """Takes `normalize`, `eps`, `log_decay` and `feature_map`, which may be a FeatureMap."""
        if feature_map is None or isinstance(feature_map, str):
            self._refuse_pattern()
            return self._linear(q, k, v, feature_map=feature_map, **options)
        if self._masks.mask is None and is_plain_elu(feature_map):
            return self._linear(q, k, v, **options)
        q, k = features(self._drawn(feature_map, q), q, k, self._masks)
        (v,) = autocast_inputs(v)
        if q.dtype == k.dtype == v.dtype:
            return self._linear(q, k, v, feature_map=None, **options)
        # A map may return wider features than it was given, and may need their range.
        wide = torch.promote_types(q.dtype, v.dtype)
        with without_autocast(q):
            y = self._linear(q.to(wide), k.to(wide), v.to(wide), feature_map=None, **options)
        return y.to(v.dtype)

    def delta_attention(
        self, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, **options: Any
    ) -> Tensor:
        """Takes `log_decay`, `scale` and `normalize_qk`."""
        self._require_causal("the delta rule")
        return self._delta(q, k, v, beta, **options)

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, silu: bool = False
    ) -> Tensor:
        """y_t = Σ_j weight[:, j] x_{t−K+1+j} + bias, for x (N, L, C) and weight (C, K).

        Padding is passed over, and each packed sequence starts from zeros.
        """
        self._require_causal("a convolution")
        return self._convolve(x, weight, bias, silu=silu)

    def _require_causal(self, what: str) -> None:
        self._refuse_pattern()
        if not self._masks.causal:
            raise ValueError(f"A type that uses {what} must set always_causal = True.")

    def _refuse_pattern(self) -> None:
        if self._masks.mask is not None:
            raise ValueError(
                "attn_mask holds a pattern or a bias, which only softmax attention can apply. "
                "Pass None or a TriangularCausalMask. For padding, use length_mask."
            )

    def _with_global_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, count: int, **options: Any
    ) -> Tensor:
        real = self._masks.key_mask
        real = k.new_ones(k.shape[:2], dtype=torch.bool) if real is None else real
        positions = self._positions(k, real)
        near = self._in_window(q, k, v, real & (positions >= count), options)
        if q.shape[1] != k.shape[1]:
            positions = token_positions(q, None).expand(q.shape[:2])
        if self._rotate_again is not None:  # Moving the query back brings them nearer.
            (q,) = self._rotate_again((options["window"][0] + count - positions).clamp(max=0), q)
        options = for_first_tokens(options)
        return merged(near, self._first_tokens(q, k, v, count, real, positions, **options))

    def _in_window(
        self, q: Tensor, k: Tensor, v: Tensor, is_near: Tensor, options: dict[str, Any]
    ) -> Any:
        """The output and the lse over the keys that are not among the first."""
        masks, self._masks = self._masks, self._masks._replace(key_mask=is_near)
        near = self._softmax(q, k, v, return_lse=True, **options)
        self._masks = masks
        return near

    # What follows is all that differs between contexts.

    def _positions(self, k: Tensor, real: Tensor) -> Tensor:
        return token_positions(k, real, self._cu_seqlens)

    def _first_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        count: int,
        real: Tensor,
        positions: Tensor,
        **options: Any,
    ) -> Any:
        """The output and the lse over the first real tokens of each query's sequence."""
        owners, places = first_tokens(real, count, self._cu_seqlens)
        owners = owners if q.shape[1] == k.shape[1] else torch.zeros_like(positions)
        groups, indices = (
            x.unsqueeze(1).expand(-1, q.shape[2], *x.shape[1:]) for x in (owners, places)
        )
        options |= self._masks._asdict()
        return gathered_attention(q, k, v, groups, indices, return_lse=True, **options)

    def _softmax(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        dropout: float = 0.0,
        reweigh: Reweigh | None = None,
        **options: Any,
    ) -> Tensor:
        options = self._masks._asdict() | options
        if reweigh is None:
            y: Tensor = functional.softmax_attention(
                q, k, v, dropout=dropout, cu_seqlens=self._cu_seqlens, **options
            )
            return y
        if self._cu_seqlens is not None:
            raise ValueError(
                "cu_seqlens is given, but a listener or a changed dropout asks for the attention "
                "weights, which packed sequences do not have. Pass them as a padded batch."
            )
        weights = reweigh(softmax_weights(q, k, **options), self._for_listeners)
        return weighted_values(weights, v, options["key_mask"])

    def _for_listeners(self, weights: Tensor) -> Tensor:
        return weights

    def _linear(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        y: Tensor = functional.linear_attention(
            q, k, v, causal=self._masks.causal, **self._tokens(), **options
        )
        return y

    def _delta(self, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, **options: Any) -> Tensor:
        y: Tensor = functional.delta_attention(q, k, v, beta, **self._tokens(), **options)
        return y

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        y: Tensor = short_convolution(x, weight, bias, **self._tokens(), **options)
        return y

    def _drawn(self, feature_map: FeatureMap, q: Tensor) -> FeatureMap:
        """The map with the random features of this call."""
        feature_map.new_feature_map(q.device)
        return feature_map

    def _tokens(self) -> dict[str, Any]:
        return {"key_mask": self._masks.key_mask, "cu_seqlens": self._cu_seqlens}


def for_first_tokens(options: dict[str, Any]) -> dict[str, Any]:
    """They have no window, and a sink counts only once. They are too few to gain from bytes."""
    return {name: x for name, x in options.items() if name not in ("window", "sinks", "int8")}


def features(feature_map: FeatureMap, q: Tensor, k: Tensor, masks: Masks) -> tuple[Tensor, Tensor]:
    """φ(q) and φ(k). A key's bias b multiplies its features by exp(b), as it would a weight."""
    if is_plain_elu(feature_map):  # As precise as the fused form.
        q, k = (x.to(accumulation_dtype(q.dtype)) for x in (q, k))
    q = feature_map.forward_queries(q)
    k = feature_map.forward_keys(without_padding(k, masks.key_mask))
    if (bias := masks.mask) is None:
        return q, k
    if bias.dim() != 4 or bias.shape[1:3] != (1, 1) or not bias.is_floating_point():
        raise ValueError("attn_mask differs between queries, which only softmax attention allows.")
    return q, k * bias[:, 0, 0, :, None, None].exp().to(k.dtype)
