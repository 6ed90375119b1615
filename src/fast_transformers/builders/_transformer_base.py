"""The options and the assembly that encoder and decoder builders share."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from .._layers.blocks import make_norm
from ..attention_registry import Bool, Choice, EventDispatcherInstance, Spec
from ..functional.frequencies import checked_scaling
from ._option import Bias, Count, Flag, Option, Rate, Real, Size
from .attention_builders import BaseAttentionBuilder
from .base import BaseBuilder

# Programs had options of these names for their own types before the layers did.
_MAY_BE_CLAIMED = {"causal", "bias", "qk_norm", "norm_eps", "rotary_base", "rotary_fraction"}
_MAY_BE_CLAIMED |= {"rotary_scaling"}


def product(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else a * b


class BaseTransformerBuilder(BaseBuilder):
    """The options of every transformer. Any other name is passed to the attention builders."""

    n_layers = Option(Count, 4)
    n_heads = Option(Size, 4)
    query_dimensions = Option(Size, 64)
    value_dimensions = Option(Size, 64)
    model_dimensions = Option(Size, lambda b: product(b.n_heads, b.value_dimensions))
    feed_forward_dimensions = Option(Size, 1024)
    dropout = Option(Rate, 0.1)
    activation = Option(Choice(["relu", "gelu", "swiglu"]), "relu")
    final_normalization = Option(Bool, True)
    event_dispatcher = Option(EventDispatcherInstance, "")
    # These reach a layer class only once set, since a user's subclass may not accept them.
    n_kv_heads = Option(Size, None)
    rotary = Option(Flag, False)
    norm_first = Option(Flag, False)
    normalization = Option(Choice(["layer", "rms"]), "layer")
    causal = Option(Flag, False)
    bias = Option(Bias, True)
    qk_norm = Option(Flag, False)
    norm_eps = Option(Real, None)
    rotary_base = Option(Real, 10_000.0)
    rotary_fraction = Option(Real, 1.0)
    rotary_scaling = Option(Spec(checked_scaling, "Scaling"), None)

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._attention_builders: list[BaseAttentionBuilder] = []

    def get(self) -> Any:
        """A new transformer."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
            return
        if self._is_own_option(name):
            super().__setattr__(name, value)
            value = getattr(self, name)
        elif name not in self._option_names():
            raise AttributeError(self._unknown_option(name))
        elif name == "local_context":
            value = self._keep_per_layer(name, value)
        self._share(name, value)

    def _keep_per_layer(self, name: str, value: Any) -> Any:
        """Keeps a list, to repeat over the layers. Returns what all layers then share."""
        self._values.pop(name, None)
        if not isinstance(value, (list, tuple)) or not value:
            return value
        for entry in value:
            self._share(name, entry)  # This checks it.
        self._values[name] = list(value)
        return None

    def _option_names(self) -> set[str]:
        shared = (builder._option_names() for builder in self._attention_builders)
        return super()._option_names().union(*shared)

    def _share(self, name: str, value: Any) -> None:
        """Pass an option that was set on to the attention builders that know it."""
        for builder in self._attention_builders:
            set_if_known(builder, name, value)

    def _size(self, name: str) -> int:
        """A size option as a number. None means the default only where that is derived."""
        size = getattr(self, name)
        default = getattr(getattr(type(self), name), "default", None)
        if size is None and callable(default):
            size = default(self)
        if size is None:
            raise ValueError(f"{name} is None, but must be set to a number before get().")
        return int(size)

    def _check_sizes(self) -> None:
        for name in ("n_layers", "n_heads", "query_dimensions", "value_dimensions"):
            self._size(name)

    def _if_set(self, *names: str) -> dict[str, Any]:
        """Those of the layers' options that are set, and are no option of a program's own type."""
        given = {name: self._values[name] for name in names if self._values.get(name) is not None}
        return {name: x for name, x in given.items() if name not in self._claimed_options()}

    def _claimed_options(self) -> set[str]:
        claimed: set[str] = set()
        for name in dir(type(self)):
            if isinstance(option := getattr(type(self), name), AttentionType):
                builder, types = getattr(self, option.side), getattr(self, name)
                for kind in [types] if isinstance(types, str) else types:
                    claimed |= builder._foreign_options(kind)
        return claimed & _MAY_BE_CLAIMED

    def _attention_layer(
        self,
        layer_class: Any,
        builder: BaseAttentionBuilder,
        attention_type: str | Sequence[str],
        index: int,
        prefix: str = "",
        **keywords: Any,
    ) -> Any:
        """The attention of layer `index`, sized by the options that start with `prefix`."""
        width = self._size("model_dimensions")
        heads = self._size(f"{prefix}n_heads")
        d_keys = self._size(f"{prefix}query_dimensions")
        d_values = self._size(f"{prefix}value_dimensions")
        builder._offered = {"query_dimensions": d_keys, "event_dispatcher": self.event_dispatcher}
        if contexts := self._values.get("local_context"):
            builder._offered["local_context"] = contexts[index % len(contexts)]
        builder._offered_to_gates = {
            "model_dimensions": width,
            "n_heads": heads,
            "n_kv_heads": keywords.get("n_kv_heads"),
            "value_dimensions": d_values,
        }
        names = [attention_type] if isinstance(attention_type, str) else attention_type
        attention = builder.get(names[index % len(names)])
        if getattr(attention, "_takes_raw_heads", False):
            keywords = {
                name: x for name, x in keywords.items() if name not in ("rotary", "qk_norm")
            }
        return layer_class(
            attention,
            width,
            heads,
            d_keys=d_keys,
            d_values=d_values,
            event_dispatcher=self.event_dispatcher,
            **self._if_set("bias"),
            **keywords,
        )

    def _transformer_layer(self, layer_class: Any, *attentions: Any) -> Any:
        return layer_class(
            *attentions,
            self._size("model_dimensions"),
            self.feed_forward_dimensions,
            self.dropout,
            self.activation,
            event_dispatcher=self.event_dispatcher,
            **self._if_set("norm_first", "normalization", "bias", "norm_eps"),
        )

    def _stack(self, stack_class: Any, layers: list[nn.Module], **keywords: Any) -> Any:
        width, eps = self._size("model_dimensions"), self._if_set("norm_eps").get("norm_eps")
        norm = make_norm(self.normalization, width, eps) if self.final_normalization else None
        return stack_class(layers, norm, event_dispatcher=self.event_dispatcher, **keywords)


def set_if_known(builder: BaseAttentionBuilder, name: str, value: Any) -> None:
    if name in builder._option_names():
        setattr(builder, name, value)


class AttentionType(Option):
    """A name that the attention builder `side` knows, or a list that repeats over the layers."""

    def __init__(self, side: str) -> None:
        self.side = side
        self.default = "full"

    def __set__(self, builder: Any, value: Any) -> None:
        is_list = isinstance(value, (list, tuple)) and len(value) > 0
        for name in value if is_list else [value]:
            if fault := getattr(builder, self.side)._fault_in(name):
                raise ValueError(f"{self.name} is invalid: {fault}")
        builder._values[self.name] = list(value) if is_list else value
