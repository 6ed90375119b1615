"""The base classes of inner attentions."""

from typing import Any

from torch import Tensor, nn

from .._layers.dense import dropout_rate
from .._layers.padding import with_tame_padding
from .._masks.objects import MaskLike
from .._masks.resolving import Biases, Masks, resolve_masks
from .._support.configured import Configured
from .._support.options import whole_number
from ..attention_registry import AttentionRegistry
from ..attention_registry.derive import register_class
from ..events import EventDispatcher
from ..functional.checks import FLOATS, accumulation_dtype, checked_qkv, same_batch
from .context import Context, Rotate


class InnerAttention(Configured):
    """A rule for weighting values.

    A type that states its rule as `attend` also steps, packs and shards. One that overrides
    `forward` instead reads whole sequences only. `class Mine(InnerAttention, name="mine")` makes
    it known to the builders, with an option for each annotated argument of its constructor.
    """

    #: It can only be causal, and takes a missing attention mask to mean that.
    always_causal = False
    #: Under a causal mask, nothing of a later token reaches an earlier one.
    can_be_causal = True
    #: It takes keys and values with fewer heads than the queries. Otherwise layers repeat them.
    grouped_heads = False
    #: Layers also pass `inputs=`, their unprojected input.
    needs_input = False
    #: Query i stands at key i, so that blank queries can take the places of cached tokens.
    positional = True
    #: It places and scales its queries and keys itself, so builders leave out rotary and qk_norm.
    _takes_raw_heads = False
    #: It has a gate on its output, so a swap does not put that of the old attention around it.
    _gates_output = False
    #: The biases from masks that it can apply. It refuses others.
    _biases: Biases = "any"

    def __init_subclass__(cls, name: str | None = None, **keywords: Any) -> None:
        """With a name, any further keyword is an option's default in the builders."""
        super().__init_subclass__(**(keywords if name is None else {}))
        if name is not None:
            register_class(AttentionRegistry, name, cls, **keywords)

    def __init__(self, event_dispatcher: str | EventDispatcher = "") -> None:
        super().__init__()
        self.event_dispatcher = EventDispatcher.get(event_dispatcher)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """The rule. q (N, L, H, E), k (N, S, G, E) and v (N, S, G, D) give (N, L, H, D).

        It may do anything to each token alone, but must mix tokens only through `context`.
        """
        raise NotImplementedError(f"{type(self).__name__} defines neither attend nor forward.")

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
        cu_seqlens: Tensor | None = None,
        rotate_again: Rotate | None = None,
    ) -> Tensor:
        """Queries (N, L, H, E), keys (N, S, H, E) and values (N, S, H, D) give (N, L, H, D).

        Types with gates need `inputs` (N, L, d_model). `cu_seqlens` holds the boundaries
        [0, ..., L] of sequences packed along L, with N = 1. A layer with rotary positions
        passes `rotate_again` to a type that moves tokens to other positions.
        """
        queries, keys, values = self._inputs(queries, keys, values, query_lengths)
        masks = self._masks(queries, keys, attn_mask, key_lengths)
        context = Context(masks, self._gate_inputs(inputs, keys), cu_seqlens, rotate_again)
        return self.attend(queries, keys, values, context)

    @classmethod
    def _has_rule(cls) -> bool:
        """Whether `attend` is all that it computes."""
        return cls.forward is InnerAttention.forward and cls.attend is not InnerAttention.attend

    @property
    def _packs(self) -> bool:
        return self._has_rule()

    def _gate_inputs(self, inputs: Tensor | None, keys: Tensor) -> Tensor | None:
        if not self.needs_input:
            return None
        name = type(self).__name__
        if inputs is None:
            raise ValueError(
                f"{name} projects its gates from the layer's input. Use it inside an "
                "attention layer, or pass that input as inputs=."
            )
        expected = (*keys.shape[:2], getattr(self, "model_dimensions", inputs.shape[-1]))
        if inputs.shape != expected:
            raise ValueError(
                f"inputs is {tuple(inputs.shape)}, but must be {expected}: one row of "
                f"model_dimensions for each key. {name} is for self attention."
            )
        return inputs

    def _inputs(
        self, queries: Tensor, keys: Tensor, values: Tensor, query_lengths: MaskLike = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The tensors of `forward`, checked under their own names and with one batch size."""
        if not _plainly_fit(queries, keys, values):
            self._check_inputs(queries, keys, values)
            queries, keys, values = same_batch(queries, keys, values)
        return with_tame_padding(queries, query_lengths), keys, values

    def _check_inputs(self, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        checked_qkv(queries, keys, values, ("queries", "keys", "values"))

    def _masks(
        self, queries: Tensor, keys: Tensor, attn_mask: MaskLike, key_lengths: MaskLike
    ) -> Masks:
        """`resolve_masks` for this type."""
        return resolve_masks(
            queries,
            keys,
            attn_mask,
            key_lengths,
            causal=self.always_causal,
            biases=self._biases,
            attention=self,
        )


def _plainly_fit(queries: Tensor, keys: Tensor, values: Tensor) -> bool:
    """A quick test that passes nearly every call."""
    if not (
        isinstance(queries, Tensor) and isinstance(keys, Tensor) and isinstance(values, Tensor)
    ):
        return False
    q, k, v, dtype = queries.shape, keys.shape, values.shape, queries.dtype
    return (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and k[2] == v[2] != 0
        and q[2] % k[2] == 0
        and q[3] == k[3]
        and dtype == keys.dtype == values.dtype
        and dtype in FLOATS
        and queries.is_cpu == keys.is_cpu == values.is_cpu
    )


class SoftmaxAttention(InnerAttention):
    """The options of every type that takes a softmax of softmax_temp · q·k."""

    def __init__(
        self,
        softmax_temp: float | None = None,
        attention_dropout: float = 0.1,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__(event_dispatcher)
        self.softmax_temp = softmax_temp
        self.dropout = nn.Dropout(attention_dropout)

    def _saved_options(self) -> dict[str, Any]:
        return {"attention_dropout": getattr(self.dropout, "p", 0.0)}

    def _temperature(self, queries: Tensor) -> Tensor | float | None:
        """The scale for `fold_scale`: None, meaning 1/√E, if softmax_temp is None or 0."""
        temperature: Tensor | float | None = self.softmax_temp
        if not isinstance(temperature, Tensor):
            return temperature or None
        if temperature.numel() != 1:
            raise ValueError(f"softmax_temp is {tuple(temperature.shape)}, but must be one number.")
        temperature = temperature.reshape(()).to(queries.device)
        return temperature.where(temperature != 0, max(queries.shape[-1], 1) ** -0.5)

    @property
    def _dropout_rate(self) -> float:
        """The functional layer's `dropout`: 0 in eval mode."""
        return dropout_rate(self.dropout)


class CausalScan(InnerAttention):
    """The flags of the types that carry a state of fixed size along the sequence."""

    always_causal = True
    grouped_heads = True
    _biases: Biases = "none"


class GatedScan(CausalScan):
    """The options of the scans that project gates from the layer's input, for each key head."""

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

    def _gate_inputs(self, inputs: Tensor | None, keys: Tensor) -> Tensor | None:
        inputs = super()._gate_inputs(inputs, keys)
        if keys.shape[2] != self.n_kv_heads:
            raise ValueError(
                f"keys have {keys.shape[2]} heads, but {type(self).__name__} has gates for "
                f"{self.n_kv_heads}. Give it the n_heads and n_kv_heads of its layer."
            )
        return inputs


def log_sigmoid(logits: Tensor) -> Tensor:
    """A gate's log decay, in at least float32, since decays compound."""
    return nn.functional.logsigmoid(logits.to(accumulation_dtype(logits.dtype)))
