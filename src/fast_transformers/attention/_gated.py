"""The rules of retention, gated-linear and delta attention, for both their forms."""

import torch
from torch import Tensor, nn

from .._options import whole_number
from .._projection import project
from ..events import EventDispatcher
from ..functional import delta_attention
from ..functional._gates import gate_log_decay, retention_log_decay
from ..functional._padding import without_padding
from ._scan import CausalScan, State, linear_scan

# The gate of Yang et al. 2024: a low rank keeps it small, a high temperature keeps it near 1.
_GATE_RANK = 16
_GATE_TEMPERATURE = 16.0

Gates = dict[str, Tensor]  # Keyword arguments of the functional layer.


class _DecayRule(CausalScan):
    """Causal linear attention whose state fades."""

    def _gates(self, inputs: Tensor | None, keys: Tensor, key_mask: Tensor | None) -> Gates:
        raise NotImplementedError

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
        options = {"causal": True, "key_mask": key_mask, **self._gates(inputs, keys, key_mask)}
        return linear_scan(queries, keys, values, state, keep_state, **options)


class RetentionRule(_DecayRule):
    """A fixed decay per head."""

    def _gates(self, inputs: Tensor | None, keys: Tensor, key_mask: Tensor | None) -> Gates:
        return {"log_decay": retention_log_decay(keys)}


class _GatedRule(CausalScan):
    """A rule with gates for each key head, projected from the layer's input."""

    needs_input = True

    def __init__(
        self,
        model_dimensions: int,
        n_heads: int,
        n_kv_heads: int | None,
        event_dispatcher: str | EventDispatcher,
    ) -> None:
        super().__init__(event_dispatcher)
        self.model_dimensions = whole_number("model_dimensions", model_dimensions)
        self.n_heads = whole_number("n_heads", n_heads)
        self.n_kv_heads = whole_number("n_kv_heads", n_heads if n_kv_heads is None else n_kv_heads)

    def _real_inputs(self, inputs: Tensor | None, keys: Tensor, key_mask: Tensor | None) -> Tensor:
        name = type(self).__name__
        if inputs is None:
            raise ValueError(
                f"{name} projects its gates from the layer's input. Use it inside an "
                "attention layer, or pass that input as inputs=."
            )
        expected = (*keys.shape[:2], self.model_dimensions)
        if inputs.shape != expected:
            raise ValueError(
                f"inputs is {tuple(inputs.shape)}, but must be {expected}: one row of "
                f"model_dimensions for each key. {name} is for self attention."
            )
        if keys.shape[2] != self.n_kv_heads:
            raise ValueError(
                f"keys have {keys.shape[2]} heads, but {name} has gates for {self.n_kv_heads}. "
                "Give it the n_heads and n_kv_heads of its layer."
            )
        return without_padding(inputs, key_mask)


class GatedLinearRule(_GatedRule, _DecayRule):
    """A learnt decay for each token and key channel."""

    def __init__(
        self,
        model_dimensions: int,
        n_heads: int,
        query_dimensions: int,
        n_kv_heads: int | None = None,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__(model_dimensions, n_heads, n_kv_heads, event_dispatcher)
        self.query_dimensions = whole_number("query_dimensions", query_dimensions)
        self.gate_down = nn.Linear(self.model_dimensions, _GATE_RANK, bias=False)
        self.gate_up = nn.Linear(_GATE_RANK, self.n_kv_heads * self.query_dimensions)

    def _gates(self, inputs: Tensor | None, keys: Tensor, key_mask: Tensor | None) -> Gates:
        x = self._real_inputs(inputs, keys, key_mask)
        logits = project(self.gate_up, project(self.gate_down, x))
        log_decay = gate_log_decay(logits, _GATE_TEMPERATURE).unflatten(-1, (self.n_kv_heads, -1))
        return {"log_decay": log_decay}


class DeltaRule(_GatedRule):
    """A learnt decay and writing strength for each token and head."""

    def __init__(
        self,
        model_dimensions: int,
        n_heads: int,
        n_kv_heads: int | None = None,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__(model_dimensions, n_heads, n_kv_heads, event_dispatcher)
        self.beta_projection = nn.Linear(self.model_dimensions, self.n_kv_heads)
        self.decay_projection = nn.Linear(self.model_dimensions, self.n_kv_heads)
        # Heads start with memories of 1,100 down to 20 tokens. A bias of 0 would give 2.
        with torch.no_grad():
            self.decay_projection.bias.copy_(torch.linspace(7, 3, self.n_kv_heads))

    def _gates(self, inputs: Tensor | None, keys: Tensor, key_mask: Tensor | None) -> Gates:
        x = self._real_inputs(inputs, keys, key_mask)
        return {
            "beta": project(self.beta_projection, x, torch.sigmoid),
            "log_decay": gate_log_decay(project(self.decay_projection, x)),
        }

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
        if state is not None and len(state) != 1:
            raise ValueError(f"state has {len(state)} tensors, but that of delta attention is [S].")
        gates = self._gates(inputs, keys, key_mask)
        output, memory = delta_attention(
            queries,
            keys,
            values,
            gates["beta"],
            log_decay=gates["log_decay"],
            normalize_qk=True,
            key_mask=key_mask,
            state=None if state is None else state[0],
            return_state=True,
        )
        return output, [memory]
