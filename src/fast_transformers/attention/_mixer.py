"""What the layers of the recent papers share around their scans."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._layers.blocks import make_norm
from .._layers.convolution import ShortConvolution
from .._layers.dense import normalize
from .._support.options import whole_number
from ..events import EventDispatcher
from ..functional.checks import accumulation_dtype, check_one_key_per_query
from ..functional.padding import without_padding
from .base import GatedScan
from .context import Context

_SHORTEST_STEP, _LONGEST_STEP = 1e-3, 1e-1


class Mixer(GatedScan):
    """A short convolution of q, k and v, a gated scan, and a norm and a gate on its output.

    Args:
        model_dimensions: The width of the layer's input, from which the gates are projected.
        n_heads: H.
        query_dimensions: E, the width of a head's queries and keys.
        value_dimensions: The width of the values of one key head. As in AttentionLayer, both
            widths are model_dimensions // n_heads by default.
        n_kv_heads: The number of key heads; H by default.
        n_value_heads: Splits the values into more heads, each with its own gates and state, that
            share the queries and keys. By default there is one for each key head.
        conv_size: The tokens that the convolution sees, or 0 for none. The paper's by default.
        bias: Only with True do the projections of β and of the output gate have one.
        norm_eps: The eps of the output's RMSNorm; 1e-6 by default.
        event_dispatcher: A dispatcher, or the name of one.
    """

    _takes_raw_heads = True
    _gates_output = True
    _default_conv_size = 4
    _has_conv_bias = False

    def __init__(
        self,
        model_dimensions: int,
        n_heads: int,
        query_dimensions: int | None = None,
        value_dimensions: int | None = None,
        n_kv_heads: int | None = None,
        *,
        n_value_heads: int | None = None,
        conv_size: int | None = None,
        bias: Literal[True, False, "qkv"] = True,
        norm_eps: float | None = None,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__(model_dimensions, n_heads, n_kv_heads, event_dispatcher)
        usual = model_dimensions // n_heads
        query_dimensions, value_dimensions = query_dimensions or usual, value_dimensions or usual
        self.query_dimensions = whole_number("query_dimensions", query_dimensions)
        self.value_dimensions = whole_number("value_dimensions", value_dimensions)
        self.n_value_heads = whole_number(
            "n_value_heads", self.n_kv_heads if n_value_heads is None else n_value_heads
        )
        self.conv_size = whole_number(
            "conv_size", self._default_conv_size if conv_size is None else conv_size, minimum=0
        )
        self.norm_eps = norm_eps
        parts, left_over = divmod(self.n_value_heads, self.n_kv_heads)
        if left_over or value_dimensions % parts:
            raise ValueError(
                f"n_value_heads is {n_value_heads}, but must split each of {self.n_kv_heads} key "
                f"heads' {value_dimensions} value_dimensions into equal parts."
            )
        channels = n_heads * query_dimensions
        channels += self.n_kv_heads * (query_dimensions + value_dimensions)
        if self.conv_size:
            self.convolution = ShortConvolution(channels, self.conv_size, self._has_conv_bias)
        self.norm = self._make_norm(value_dimensions // parts)
        self._add_gates(bias is True)

    def _saved_options(self) -> dict[str, Any]:
        gate = getattr(self, "gate_projection", getattr(self, "gate_up", None))
        return {"bias": getattr(gate, "bias", None)}

    def _make_norm(self, head_width: int) -> nn.Module:
        return make_norm("rms", head_width, self.norm_eps)

    def _add_gates(self, bias: bool) -> None:
        raise NotImplementedError

    def _heads(
        self, q: Tensor, k: Tensor, v: Tensor, context: Context
    ) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v after the convolution, with a key head for each value head."""
        self._check_heads(q, k, v)
        q, k, v = q.flatten(2), k.flatten(2), v.flatten(2)
        if self.conv_size:
            mixed = self.convolution(torch.cat([q, k, v], 2), context)
            q, k, v = mixed.split([q.shape[2], k.shape[2], v.shape[2]], 2)
        else:  # As a convolution would. NaN there would reach gradients through the norm.
            q, v = (without_padding(x, context._masks.key_mask) for x in (q, v))
        return self._shared(q), self._shared(k), self._per_value_head(v)

    def _shared(self, x: Tensor) -> Tensor:
        """Flat queries or keys, as heads: those of a key head once for each of its value heads."""
        if self.n_heads == 1:
            return x.unsqueeze(2).expand(-1, -1, self.n_value_heads, -1)
        if self.n_value_heads > self.n_kv_heads:
            x = x.unflatten(2, (self.n_kv_heads, -1))
            x = x.repeat_interleave(self.n_value_heads // self.n_kv_heads, dim=2).flatten(2)
        return torch.unflatten(x, 2, (-1, self.query_dimensions))

    def _per_value_head(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 2, (self.n_value_heads, -1))

    def _gated(self, y: Tensor, gate: Tensor) -> Tensor:
        """norm(y) · gate, for y (N, L, ·, ·) and a flat gate, in the heads of the queries."""
        weight = getattr(self.norm, "weight", None)  # Under autocast it is wider than y.
        gated = normalize(self.norm, y if weight is None else y.to(weight.dtype)).flatten(2) * gate
        return torch.unflatten(gated.to(y.dtype), 2, (self.n_heads, -1))

    def _check_heads(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        check_one_key_per_query(q, k, type(self).__name__)
        found = q.shape[2], q.shape[3], v.shape[3]
        built = self.n_heads, self.query_dimensions, self.value_dimensions
        if found != built:
            raise ValueError(
                f"n_heads, query_dimensions and value_dimensions of the tensors are {found}, but "
                f"{type(self).__name__} was built for {built}. Give it the sizes of its layer."
            )


def initial_step_bias(count: int) -> nn.Parameter:
    """Biases whose softplus is log-uniform between the shortest and the longest step."""
    steps = torch.empty(count).uniform_(math.log(_SHORTEST_STEP), math.log(_LONGEST_STEP)).exp()
    return nn.Parameter(steps.expm1().log())


def initial_log_rates(count: int, lowest: float) -> nn.Parameter:
    """The logs of rates of decay that are uniform between `lowest` and 16."""
    return nn.Parameter(torch.empty(count).uniform_(lowest, 16).log())


def step_sizes(logits: Tensor, bias: Tensor) -> Tensor:
    """Δ = softplus(logits + bias), in at least float32, since decays compound."""
    return functional.softplus(logits.to(accumulation_dtype(logits.dtype)) + bias)


def decay_over(steps: Tensor, log_rates: Tensor) -> Tensor:
    """The log decay −exp(log_rates) · Δ."""
    return steps * -log_rates.to(steps.dtype).exp()
