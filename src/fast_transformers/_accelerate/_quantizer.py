"""transformers' own `save_pretrained` and `from_pretrained`, for a model with int8 layers.

The files have each such weight as its packed bytes, under its usual name. That is how a load knows
which layers they are, whatever class it builds and however transformers renames them. Where this
method is not registered, transformers only warns, and then fails on the shape of those bytes.
"""

import inspect
import re
from collections.abc import Iterable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._layers.quantized import hold, quantized_class
from .._layers.quantized_weight import Int8Weight
from .._layers.quantizing import quantized_layers
from .._support.int8_mark import is_marked
from ._choice import route_model
from ._handle import Acceleration
from ._saves import int8_weights, refuse_to_save
from .int8_attention import mark_attention

METHOD = "fast-transformers"


@register_quantization_config(METHOD)
class Int8Config(QuantizationConfigMixin):
    """`sizes` lists each (outputs, inputs) that occurs. Packed bytes are padded, and hide them.

    `attention` is that of `quantize`, and `float_attention` names the modules that it left out.
    """

    def __init__(
        self,
        sizes: Iterable[Iterable[int]],
        quant_method: Any = METHOD,
        attention: bool = False,
        float_attention: Iterable[str] = (),
    ) -> None:
        if attention:
            self.attention, self.float_attention = True, list(float_attention)
        self.quant_method, self.sizes = quant_method, sorted(map(list, set(map(tuple, sizes))))


@register_quantizer(METHOD)
class Int8Quantizer(HfQuantizer):
    requires_calibration = True  # It loads int8 files, and leaves rounding to `quantize`.
    is_trainable = True
    quantization_config: Int8Config

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """Each layer that may be in int8 waits to see what it is given."""
        kept_wide: Any = getattr(model, "_get_dtype_plan", lambda _: {})(model.config.dtype)
        for name, layer in model.named_modules():
            if (kind := quantized_class(layer)) is None:
                continue
            shape = layer.weight.shape
            sizes = tuple(shape[::-1] if kind.transposed else shape)
            if list(sizes) in self.quantization_config.sizes:
                wide = (x for part, x in kept_wide.items() if re.search(part, f"{name}.weight"))
                form = next(wide, layer.weight.dtype), sizes, kind.transposed
                vars(layer)["register_parameter"] = partial(_receive, layer, name, form)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        """transformers then leaves the check of its shape to us."""
        path, _, name = param_name.rpartition(".")
        return name == "weight" and "register_parameter" in vars(model.get_submodule(path))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """It becomes just what `quantize` makes. A model that is marked cannot be cast or train."""
        for layer in model.modules():
            vars(layer).pop("register_parameter", None)
        del model.hf_quantizer, model.quantization_method, model.is_quantized
        if getattr(config := self.quantization_config, "attention", False):
            named = _by_path_in_base(model)
            mark_attention(model, (x for path, x in named if path in config.float_attention))
        _describe(model)
        if quantized_layers(model):
            route_model(model, Acceleration(type(model).__name__), skip_padding=False)


def _receive(layer: Any, path: str, form: Any, name: str, value: Tensor | None) -> None:
    if name == "weight" and value is not None:
        if value.dtype is torch.uint8:
            try:
                value = Int8Weight.restored(value, *form)
            except ValueError as error:
                raise ValueError(f"The checkpoint's {path}.weight does not fit: {error}") from error
            vars(value)["_is_hf_initialized"] = True
        if value.shape != layer.weight.shape:
            found, wanted = tuple(value.shape), tuple(layer.weight.shape)
            raise ValueError(f"The checkpoint's {path}.weight is {found}, but must be {wanted}.")
        if isinstance(value, Int8Weight):
            hold(layer, value)
    nn.Module.register_parameter(layer, name, value)  # type: ignore[arg-type]


def _by_path_in_base(model: Any) -> Iterable[tuple[str, nn.Module]]:
    """Under names that stay the same with another head."""
    return model.base_model.named_modules()  # type: ignore[no-any-return]


def _describe(model: Any) -> None:
    """Makes its config say what it holds now. Models may share a config, and change."""
    given = getattr(model.config, "quantization_config", None)
    method = None if given is None else dict(given).get("quant_method")
    if weights := int8_weights(model):
        if method not in (None, METHOD):
            refuse_to_save(next(iter(weights)), f"the config has room for {method} alone")
        left = [path for path, x in _by_path_in_base(model) if not is_marked(x)]
        sizes, attention = (x.sizes for x in weights.values()), any(map(is_marked, model.modules()))
        model.config.quantization_config = Int8Config(sizes, METHOD, attention, left).to_dict()
    elif method == METHOD:
        del model.config.quantization_config


def _are_rearranged(model: Any, names: Iterable[str]) -> bool:
    """Whether transformers would split, join or permute one of these weights as it saves."""
    found = [x for x in get_model_conversion_mapping(model) if isinstance(x, WeightConverter)]
    for name in names:
        if any(x.rename_source_key(name)[1] for x in found):
            refuse_to_save(name, "transformers would rearrange its bytes as it loads them")
    backwards = [x.reverse_transform() for x in found]
    return any(x.rename_source_key(name)[1] for x in backwards for name in names)


_theirs = PreTrainedModel.save_pretrained


@wraps(_theirs)
def save_pretrained(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if weights := int8_weights(self):
        layers = quantized_layers(self)
        for name in weights:
            if self.get_submodule(name.rpartition(".")[0]) not in layers:
                refuse_to_save(name, "its layer is not exactly a Linear or an Embedding")
        if _are_rearranged(self, weights):
            call = inspect.signature(_theirs).bind(self, *args, **kwargs)
            call.arguments["save_original_format"] = False
            args, kwargs = call.args[1:], call.kwargs
    _describe(self)
    return _theirs(self, *args, **kwargs)


PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[assignment]
