"""Builders of encoders and decoders. Subclasses swap parts by overriding the `_get_*` hooks."""

from typing import Any

from ..attention import AttentionLayer
from ..recurrent.attention import RecurrentAttentionLayer, RecurrentCrossAttentionLayer
from ..recurrent.transformers import (
    RecurrentTransformerDecoder,
    RecurrentTransformerDecoderLayer,
    RecurrentTransformerEncoder,
    RecurrentTransformerEncoderLayer,
)
from ..transformers import (
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from ._option import Flag, Option, Size
from ._transformer_base import AttentionType, BaseTransformerBuilder, product, set_if_known
from .attention_builders import (
    AttentionBuilder,
    BaseAttentionBuilder,
    RecurrentAttentionBuilder,
    RecurrentCrossAttentionBuilder,
)

__all__ = [
    "BaseTransformerBuilder",
    "BaseTransformerDecoderBuilder",
    "BaseTransformerEncoderBuilder",
    "RecurrentDecoderBuilder",
    "RecurrentEncoderBuilder",
    "TransformerDecoderBuilder",
    "TransformerEncoderBuilder",
]

_SELF_ONLY = (
    "n_kv_heads",
    "rotary",
    "rotary_base",
    "rotary_fraction",
    "rotary_scaling",
    "causal",
    "qk_norm",
    "norm_eps",
)
_CROSS_SIZES = ("n_heads", "query_dimensions", "value_dimensions")


class BaseTransformerEncoderBuilder(BaseTransformerBuilder):
    """Builds an encoder from the classes that its hooks return."""

    attention_type = AttentionType("attention")
    skip_padding = Option(Flag, False)

    def __init__(self) -> None:
        super().__init__()
        self._attention_builders = [self._get_attention_builder()]

    @property
    def attention(self) -> BaseAttentionBuilder:
        """The builder that holds the attention options."""
        return self._attention_builders[0]

    def get(self) -> Any:
        """A new encoder."""
        self._check_sizes()
        layers = [self._layer(index) for index in range(self.n_layers)]
        kind = self._get_encoder_class()
        reads_batches = not hasattr(kind, "prefill")
        return self._stack(kind, layers, **(self._if_set("skip_padding") if reads_batches else {}))

    def _layer(self, index: int) -> Any:
        attention = self._attention_layer(
            self._get_attention_layer_class(),
            self.attention,
            self.attention_type,
            index,
            **self._if_set(*_SELF_ONLY),
        )
        return self._transformer_layer(self._get_encoder_layer_class(), attention)

    def _get_attention_builder(self) -> BaseAttentionBuilder:
        return AttentionBuilder()

    def _get_attention_layer_class(self) -> type:
        return AttentionLayer

    def _get_encoder_layer_class(self) -> type:
        return TransformerEncoderLayer

    def _get_encoder_class(self) -> type:
        return TransformerEncoder


class TransformerEncoderBuilder(BaseTransformerEncoderBuilder):
    """Builds a TransformerEncoder.

    Example:
        TransformerEncoderBuilder.from_kwargs(attention_type="linear", n_layers=2).get()
    """


class RecurrentEncoderBuilder(BaseTransformerEncoderBuilder):
    """Builds a RecurrentTransformerEncoder."""

    def _get_attention_builder(self) -> BaseAttentionBuilder:
        return RecurrentAttentionBuilder()

    def _get_attention_layer_class(self) -> type:
        return RecurrentAttentionLayer

    def _get_encoder_layer_class(self) -> type:
        return RecurrentTransformerEncoderLayer

    def _get_encoder_class(self) -> type:
        return RecurrentTransformerEncoder


class BaseTransformerDecoderBuilder(BaseTransformerBuilder):
    """Builds a decoder from the classes that its hooks return.

    `causal`, `rotary`, `alibi`, `qk_norm` and `n_kv_heads` apply to self attention only.
    """

    self_attention_type = AttentionType("self_attention")
    cross_attention_type = AttentionType("cross_attention")
    cross_n_heads = Option(Size, lambda b: b.n_heads)
    cross_query_dimensions = Option(Size, lambda b: b.query_dimensions)
    cross_value_dimensions = Option(Size, lambda b: b.value_dimensions)
    #: The width of the memory.
    cross_model_dimensions = Option(
        Size,
        lambda b: product(
            b.cross_n_heads or b.n_heads, b.cross_value_dimensions or b.value_dimensions
        ),
    )

    def __init__(self) -> None:
        super().__init__()
        self._attention_builders = [
            self._get_self_attention_builder(),
            self._get_cross_attention_builder(),
        ]

    @property
    def self_attention(self) -> BaseAttentionBuilder:
        """The builder that holds the options of self attention."""
        return self._attention_builders[0]

    @property
    def cross_attention(self) -> BaseAttentionBuilder:
        """The builder that holds the options of cross attention."""
        return self._attention_builders[1]

    def get(self) -> Any:
        """A new decoder."""
        self._check_sizes()
        layers = [self._layer(index) for index in range(self.n_layers)]
        return self._stack(self._get_decoder_class(), layers)

    def _layer(self, index: int) -> Any:
        self_attention = self._attention_layer(
            self._get_self_attention_layer_class(),
            self.self_attention,
            self.self_attention_type,
            index,
            **self._if_set(*_SELF_ONLY),
        )
        cross_attention = self._attention_layer(
            self._get_cross_attention_layer_class(),
            self.cross_attention,
            self.cross_attention_type,
            index,
            prefix="cross_",
            d_model_keys=self._size("cross_model_dimensions"),
        )
        layer_class = self._get_decoder_layer_class()
        return self._transformer_layer(layer_class, self_attention, cross_attention)

    def _share(self, name: str, value: Any) -> None:
        set_if_known(self.self_attention, name, value)
        if name not in ("n_kv_heads", "rotary", "alibi"):
            set_if_known(self.cross_attention, name, value)
        # To cross attention, n_heads is cross_n_heads if that is set, and so on.
        size = name.removeprefix("cross_")
        if size in _CROSS_SIZES:
            chosen = self._values.get(f"cross_{size}") or self._values.get(size)
            set_if_known(self.cross_attention, size, chosen)

    def _get_self_attention_builder(self) -> BaseAttentionBuilder:
        return AttentionBuilder()

    def _get_cross_attention_builder(self) -> BaseAttentionBuilder:
        return AttentionBuilder()

    def _get_self_attention_layer_class(self) -> type:
        return AttentionLayer

    def _get_cross_attention_layer_class(self) -> type:
        return AttentionLayer

    def _get_decoder_layer_class(self) -> type:
        return TransformerDecoderLayer

    def _get_decoder_class(self) -> type:
        return TransformerDecoder


class TransformerDecoderBuilder(BaseTransformerDecoderBuilder):
    """Builds a TransformerDecoder."""


class RecurrentDecoderBuilder(BaseTransformerDecoderBuilder):
    """Builds a RecurrentTransformerDecoder."""

    def _get_self_attention_builder(self) -> BaseAttentionBuilder:
        return RecurrentAttentionBuilder()

    def _get_cross_attention_builder(self) -> BaseAttentionBuilder:
        return RecurrentCrossAttentionBuilder()

    def _get_self_attention_layer_class(self) -> type:
        return RecurrentAttentionLayer

    def _get_cross_attention_layer_class(self) -> type:
        return RecurrentCrossAttentionLayer

    def _get_decoder_layer_class(self) -> type:
        return RecurrentTransformerDecoderLayer

    def _get_decoder_class(self) -> type:
        return RecurrentTransformerDecoder
