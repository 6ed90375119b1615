"""The four Linears around an inner attention, shared by the parallel and recurrent layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._masks.objects import MaskLike
from .._support.configured import Configured
from .._support.options import whole_number
from ..events import EventDispatcher
from ..functional.frequencies import checked_scaling
from ..functional.rotary import rotate, turned_channels
from ..functional.weights import repeat_heads
from .blocks import make_norm
from .dense import normalize, project
from .padding import with_tame_padding


class Projections(Configured):
    """The children and options of an attention layer. AttentionLayer describes them.

    In self attention, one child `qkv_projection` may take the place of the first three Linears.
    """

    def __init__(
        self,
        attention: Any,
        d_model: int,
        n_heads: int,
        d_keys: int | None = None,
        d_values: int | None = None,
        event_dispatcher: str | EventDispatcher = "",
        *,
        d_model_keys: int | None = None,
        n_kv_heads: int | None = None,
        rotary: bool = False,
        rotary_base: float = 10_000.0,
        rotary_fraction: float = 1.0,
        rotary_scaling: dict[str, Any] | None = None,
        causal: bool = False,
        bias: bool | str = True,
        qk_norm: bool = False,
        norm_eps: float | None = None,
    ) -> None:
        super().__init__()
        d_model = whole_number("d_model", d_model)
        n_heads = whole_number("n_heads", n_heads)
        d_keys = whole_number("d_keys", d_keys or d_model // n_heads)
        d_values = whole_number("d_values", d_values or d_model // n_heads)
        d_model_keys = whole_number("d_model_keys", d_model_keys or d_model)
        key_heads = n_heads if n_kv_heads is None else whole_number("n_kv_heads", n_kv_heads)
        if n_heads % key_heads:
            raise ValueError(f"n_kv_heads is {key_heads}, but must divide n_heads, {n_heads}.")
        if rotary:
            turned_channels(d_keys, rotary_base, rotary_fraction)
        if causal:
            check_can_be_causal(attention)

        self.inner_attention = attention
        self.query_projection = nn.Linear(d_model, n_heads * d_keys, bool(bias))
        self.key_projection = nn.Linear(d_model_keys, key_heads * d_keys, bool(bias))
        self.value_projection = nn.Linear(d_model_keys, key_heads * d_values, bool(bias))
        self.out_projection = nn.Linear(n_heads * d_values, d_model, bias is True)
        if qk_norm:
            self.query_norm = make_norm("rms", d_keys, norm_eps)
            self.key_norm = make_norm("rms", d_keys, norm_eps)
        self.n_heads = n_heads
        self.n_kv_heads = None if n_kv_heads is None else key_heads
        self.rotary, self.rotary_base, self.rotary_fraction = rotary, rotary_base, rotary_fraction
        self.rotary_scaling = checked_scaling(rotary_scaling)
        self.causal, self.qk_norm = causal, qk_norm
        self.event_dispatcher = EventDispatcher.get(event_dispatcher)

    def _saved_options(self) -> dict[str, Any]:
        """Those that are kept under no name of their own."""
        query, key, out = self.query_projection, self.key_projection, self.out_projection
        has_bias = [getattr(x, "bias", None) is not None for x in (query, out)]
        return {
            "attention": self.inner_attention,
            "d_model": getattr(query, "in_features", 1),
            "d_keys": getattr(query, "out_features", 200 * self.n_heads) // self.n_heads,
            "d_values": getattr(out, "in_features", self.n_heads) // self.n_heads,
            "d_model_keys": getattr(key, "in_features", 1),
            "bias": has_bias[1] or (has_bias[0] and "qkv"),
            "norm_eps": getattr(getattr(self, "query_norm", None), "eps", None),
        }

    def _project(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        """The heads of all three."""
        if (joined := self._modules.get("qkv_projection")) is None:
            return self._project_queries(queries), *self._project_memory(keys, values)
        if keys is not queries or values is not queries:
            raise ValueError("With a qkv_projection, queries, keys and values must be one tensor.")
        return torch.unflatten(project(joined, queries), -1, (3, self.n_heads, -1)).unbind(-3)

    def _project_queries(self, queries: Tensor) -> Tensor:
        """(..., d_model) → (..., H, E)."""
        q = torch.unflatten(project(self.query_projection, queries), -1, (self.n_heads, -1))
        return normalize(self.query_norm, q) if self.qk_norm else q

    def _project_memory(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """(..., d_model_keys) → (..., H_kv, E) and (..., H_kv, D)."""
        heads = (self.n_kv_heads or self.n_heads, -1)
        k = torch.unflatten(project(self.key_projection, keys), -1, heads)
        v = torch.unflatten(project(self.value_projection, values), -1, heads)
        return normalize(self.key_norm, k) if self.qk_norm else k, v

    def _tamed(self, *pairs: tuple[Tensor, MaskLike]) -> list[Tensor]:
        """Each sequence with its length mask: NaN in padding would reach the weights' gradients."""
        found: list[Tensor] = []
        for i, (x, lengths) in enumerate(pairs):
            is_repeat = i and x is pairs[i - 1][0] and lengths is pairs[i - 1][1]
            found.append(found[-1] if is_repeat else with_tame_padding(x, lengths))
        return found

    def _rotate(self, positions: Tensor, *tensors: Tensor, again: bool = False) -> list[Tensor]:
        options: Any = {"base": self.rotary_base, "fraction": self.rotary_fraction}
        return rotate(positions, *tensors, scaling=self.rotary_scaling, again=again, **options)

    def _extras(self, inputs: Tensor) -> dict[str, Any]:
        """The keywords that only some inner attentions take."""
        extras = gate_inputs(self.inner_attention, inputs)
        if self.rotary and getattr(self.inner_attention, "_moves_tokens", False):
            extras["rotate_again"] = partial(self._rotate, again=True)
        return extras

    def _fit_heads(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Repeat grouped heads for an inner attention that cannot share them itself."""
        if self.n_kv_heads is None or getattr(self.inner_attention, "grouped_heads", False):
            return keys, values
        return repeat_heads(keys, self.n_heads), repeat_heads(values, self.n_heads)

    def _check_sequences(self, **sequences: Tensor) -> None:
        """`queries`, `keys` and `values` must be 3-D, and as wide as their projections."""
        for name, x in sequences.items():
            if x.dim() != 3:
                raise ValueError(f"{name} is {tuple(x.shape)}, but must be (N, length, width).")
            linear = getattr(self, _PROJECTION_OF[name], None)
            if type(linear) is nn.Linear and x.shape[2] != linear.in_features:
                raise ValueError(
                    f"{name} is {x.shape[2]} wide, but this layer was built for "
                    f"{linear.in_features}. {_QUERY_ADVICE if name == 'queries' else _KEY_ADVICE}"
                )


def check_can_be_causal(attention: object) -> None:
    if not getattr(attention, "can_be_causal", True):
        raise ValueError(
            f"causal is True, but {type(attention).__name__} lets later tokens reach earlier ones. "
            'Choose a type such as "full", "local" or "causal-linear".'
        )


def gate_inputs(attention: object, inputs: Tensor | None) -> dict[str, Any]:
    """The extra keyword for an inner attention that projects gates from the layer's input."""
    return {"inputs": inputs} if getattr(attention, "needs_input", False) else {}


_PROJECTION_OF = {
    "queries": "query_projection",
    "keys": "key_projection",
    "values": "value_projection",
}
_QUERY_ADVICE = "Set d_model, or a builder's model_dimensions."
_KEY_ADVICE = (
    "Set d_model_keys, or a decoder builder's cross_model_dimensions: the width of the memory, "
    "which defaults to cross_n_heads · cross_value_dimensions."
)
