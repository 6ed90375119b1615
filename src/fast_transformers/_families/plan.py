"""All the ways in which the families' stacks differ."""

from dataclasses import dataclass
from typing import Any

FULL, SLIDING, DELTA = "full_attention", "sliding_attention", "linear_attention"


class Unimplemented(ValueError):
    """A model has a field, a value or a module that its family's file does not describe."""


def require(field: str, value: Any, implemented: list[Any]) -> None:
    if value not in implemented:
        raise Unimplemented(
            f"{field} in the config is {value!r:.100}, which is not implemented. "
            f"It must be {' or '.join(map(repr, implemented))}."
        )


def require_all(fields: dict[str, Any], implemented: dict[str, list[Any]]) -> None:
    for name in filter(fields.__contains__, implemented):
        require(name, fields[name], implemented[name])


@dataclass(frozen=True)
class Plan:
    """One stack. A family takes each option from a field of its config, or fixes it."""

    width: int
    depth: int
    heads: int
    trained_length: int = 1

    # Before the first layer. `Embeddings` describes most of these.
    vocabulary: int | None = None
    learned_positions: int | None = None  # How many.
    position_offset: int = 0
    padding_id: int | None = None
    token_types: int | None = None  # How many.
    types_are_tokens: bool = False
    scales_tokens: bool = False  # By √width.
    scales_vectors: bool = False
    rounds_scale: bool = False
    first_norm: bool = False

    # Attention.
    causal: bool = False
    cross: bool = False
    kv_heads: int | None = None
    head_width: int | None = None
    attention_bias: bool | str = True
    is_scaled: bool = True  # Scores are divided by √scale_width, which is head_width by default,
    scale_width: float | None = None
    scales_by_depth: bool = False  # and then by the layer's number.
    layer_types: list[str] | None = None  # By default all slide if there is a window.
    window: int | None = None  # If causal, the keys that a query sees. Else those on either side.
    rope: dict[str, Any] | None = None  # As in transformers.
    rope_by_type: bool = False  # It has one such dict for each type of layer.
    partial_rope: bool = False  # Whether its partial_rotary_factor is heeded.
    qk_norm: bool = False
    gates_attention: bool = False
    buckets: int | None = None  # Of a DistanceBias, which all layers share.
    bucket_reach: int = 128

    # Layers of the type DELTA.
    delta_heads: int = 1
    delta_value_heads: int = 1
    delta_key_width: int = 1
    delta_value_width: int = 1
    delta_taps: int = 1

    # The feed-forward network.
    hidden: int | None = None  # 4 · width by default.
    activation: str = "gelu"  # Under transformers' name.
    gated: bool = False
    joins_gate: bool = False  # One matrix holds the gate's rows, and then the others.
    hidden_bias: bool = True

    # Norms.
    norm: str = "layer"  # Or "rms", or "rms + 1".
    eps: float = 1e-5
    norm_bias: bool = True
    norm_first: bool = False  # Each branch has its norm in front, and the stack a last one.
    norm_pairs: bool = False  # And each branch another behind it.

    # The rates of dropout.
    input_dropout: float = 0.0
    weight_dropout: float | None = 0.0  # Of attention's weights.
    attention_dropout: float = 0.0  # Of its branch.
    hidden_dropout: float = 0.0
    network_dropout: float = 0.0  # Of the feed-forward branch.
    last_dropout: float = 0.0
    layer_dropout: float | None = 0.0  # Of whole layers, which is not implemented in training.

    def kinds(self) -> list[str]:
        """The type of each layer."""
        return self.layer_types or [FULL if self.window is None else SLIDING] * self.depth
