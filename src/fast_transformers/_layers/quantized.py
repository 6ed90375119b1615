"""Layers whose `weight` is an `Int8Weight`. Gradients pass through them, but never reach it."""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._support.torch_functions import names
from ..backends.int8 import pack, packed_shape
from ..functional import int8
from .quantized_weight import Int8Weight, look_up, project, refuse

_CONV1D = "transformers.pytorch_utils", "Conv1D"
# transformers' embeddings that only multiply what they look up, in models that read no other rows.
_SCALED = {
    f"{x}ScaledWordEmbedding" for x in names("Bart MBart M2M100 GemmaText Gemma2Text Gemma3Text")
}
REPLACED = "have its weight removed, pruned or parametrized"


def gains(sizes: tuple[int, ...], itemsize: int = 4) -> bool:
    """Whatever the format, since a state_dict fits only if the same layers are chosen as then."""
    outputs, inputs = sizes
    return (outputs + -outputs % 16) * (inputs + -inputs % 64 + 4) < outputs * inputs * itemsize


class Quantized(nn.Module):
    """What the quantised layers share. `hold` makes one of a float layer.

    Their constructors serve LanguageModel's folders. Those have the weight as the two buffers
    `packed` and `like`, as old pickles do, and `settle` joins them.
    """

    weight: Any
    transposed = False  # Whether the weight is (inputs, outputs).
    _has_scaled_table = False  # Whether that weight is also one of a `_SCALED` embedding.

    def __prepare_scriptable__(self) -> NoReturn:
        refuse("be scripted, though torch.jit.trace and torch.export take it")

    @property
    def _shape(self) -> tuple[int, int]:
        """(outputs, inputs)."""
        raise NotImplementedError

    def _await_buffers(self) -> None:
        del self._parameters["weight"]
        self.register_buffer("packed", torch.empty(packed_shape(*self._shape), dtype=torch.uint8))
        self.register_buffer("like", torch.empty(0), persistent=False)

    def settle(self) -> None:
        stored: Any = self._buffers.get("packed")
        if stored is None or stored.is_meta:
            return
        # On the bytes, so that the layers which share those get one weight.
        if "weight" not in vars(stored):
            stored.weight = Int8Weight.restored(
                stored, self.get_buffer("like").dtype, self._shape, self.transposed
            )
        others = dict(self._parameters)
        self._parameters.clear()
        self._parameters.update(weight=stored.weight, **others)
        del self.packed, self.like

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if vars(self).pop("transposed", False):  # Format 3 made a QuantizedLinear of a Conv1D.
            from .quantized_conv1d import QuantizedConv1D

            self.__class__ = QuantizedConv1D
        self.settle()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and "weight" in self._parameters:
            form = (value.sizes, value.transposed) if isinstance(value, Int8Weight) else None
            if form != (self._shape, self.transposed):
                refuse("be given a weight in floats, or of another shape")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            refuse(REPLACED)
        super().__delattr__(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name != "weight" and isinstance(param, Int8Weight):
            refuse(REPLACED)
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to` and its kin. torch's own way swaps the weight, which fails once it was compiled."""
        weight = self.weight
        converted, self._parameters["weight"] = weight.converted(fn), None
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters["weight"] = weight
        if converted.device == weight.device:
            weight.data = converted
        else:
            self.weight = converted.frozen()
        return self

    # A state_dict has the bytes under `weight`. Their shape fits no float layer, so that even a
    # lenient load fails, where a key of another name would leave that layer with random weights.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            destination[f"{prefix}weight"] = self.weight.packed.detach()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        key, errors = f"{prefix}weight", args[-1]
        if isinstance(stored := state_dict.get(key), Tensor) and type(stored) is not Int8Weight:
            # PEFT's files have the floats of an embedding that is adapted or was resized.
            is_pefts = prefix.endswith("base_layer.") or prefix.startswith("base_model.model.")
            # Format 3 left a half-precision layer in floats unless it gained in that precision,
            # and so it did a scaled embedding and its head.
            was_left = stored.itemsize == 2 and not gains(self._shape, itemsize=2)
            if (was_left or self._has_scaled_table) and stored.shape == self.weight.shape:
                stored = pack(stored.t() if self.transposed else stored)
            if stored.dtype is not torch.uint8 and not is_pefts:
                refuse(f"load a float weight, which {key} is")
            try:
                if stored.dtype is torch.uint8:
                    form = self._shape, self.transposed
                    state_dict[key] = Int8Weight.restored(stored, self.weight.dtype, *form)
            except ValueError as error:
                errors.append(f"size mismatch for {key}: {error}")
                return
        super()._load_from_state_dict(state_dict, prefix, *args)


class QuantizedLinear(Quantized, nn.Linear):
    """What `quantize` makes of a Linear."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features, bias)
        self._await_buffers()

    @property
    def _shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def forward(self, input: Tensor) -> Tensor:
        return self.project(input)

    def project(self, x: Tensor, activation: str = "none") -> Tensor:
        sizes = self.out_features, self.in_features
        return project(self._parameters["weight"], x, self.bias, sizes, activation)


class QuantizedEmbedding(Quantized, nn.Embedding):
    """What `quantize` makes of an Embedding."""

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        super().__init__(num_embeddings, embedding_dim)
        self._await_buffers()

    @property
    def _shape(self) -> tuple[int, int]:
        return self.num_embeddings, self.embedding_dim

    def forward(self, input: Tensor) -> Tensor:
        return look_up(self.weight, input, self._shape)

    def rows(self, tokens: Tensor) -> Tensor:
        """For int64 tokens that are known to exist."""
        weight = self.weight
        return int8.lookup(tokens, weight.packed, self._shape, weight.like)


@cache
def _scaled_class(theirs: type) -> Any:
    """Their forward, whose call of `super()` reaches ours."""

    def reduce(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _empty_scaled, (theirs,), self.__getstate__()

    members = {"__reduce_ex__": reduce, "__module__": __name__}
    return type(f"Quantized{theirs.__name__}", (theirs, QuantizedEmbedding), members)


def _empty_scaled(theirs: type) -> Any:
    """Pickles name this, since they cannot name the class."""
    return object.__new__(_scaled_class(theirs))


def is_scaled(kind: type) -> bool:
    return kind.__name__ in _SCALED and kind.__module__.startswith("transformers.models.")


def quantized_class(layer: nn.Module) -> type[Quantized] | None:
    """What a float layer would become. A subclass may do anything with its weight, so it stays."""
    kind = type(layer)
    if (kind.__module__, kind.__name__) == _CONV1D:
        from .quantized_conv1d import QuantizedConv1D

        return QuantizedConv1D
    if is_scaled(kind):
        return _scaled_class(kind)  # type: ignore[arg-type, no-any-return]
    return (
        QuantizedLinear
        if kind is nn.Linear
        else QuantizedEmbedding
        if kind is nn.Embedding
        else None
    )


def hold(layer: Any, weight: Int8Weight) -> None:
    """The layer stays the same object, and computes what it should after each of these steps."""
    kind = quantized_class(layer) or type(layer)
    fields = ("num_embeddings", "embedding_dim") if issubclass(kind, nn.Embedding) else ()
    fields = fields or (("nf", "nx") if kind.transposed else ("out_features", "in_features"))
    vars(layer).update(zip(fields, weight.sizes, strict=True))
    layer._parameters["weight"] = weight
    layer.__class__ = kind
