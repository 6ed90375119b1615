"""transformers' own `save_pretrained` and `from_pretrained`, for a model with int8 layers.

The files have each such weight as its packed bytes, under its usual name. A load knows them by
those bytes, whatever class it builds, however transformers renames them and whatever the config
says. The config's mark is for other readers: transformers alone warns of it, and fails on shapes.
"""

import inspect
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.modeling_utils import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._layers.quantized import hold, quantized_class
from .._layers.quantized_weight import Int8Weight
from .._layers.quantizing import quantized_layers
from .._support.int8_mark import is_marked
from ..backends.int8 import stored_sizes
from ._choice import route_model
from ._handle import Acceleration
from ._saves import int8_weights, refuse_to_save
from .int8_attention import mark_attention

METHOD = "fast-transformers"


@register_quantization_config(METHOD)
class Int8Config(QuantizationConfigMixin):
    """`attention` is that of `quantize`, and `float_attention` the modules that it left out."""

    def __init__(
        self,
        quant_method: Any = METHOD,
        attention: bool = False,
        float_attention: Iterable[str] = (),
    ) -> None:
        self.quant_method = quant_method
        if attention:
            self.attention, self.float_attention = True, list(float_attention)


@register_quantizer(METHOD)
class Int8Quantizer(HfQuantizer):
    requires_calibration = True  # It loads int8 files, and leaves rounding to `quantize`.
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> Any:
        """Bytes are not cast to floats, nor floats to the bytes of an int8 layer's state_dict."""
        return None if dtype is torch.uint8 else super().get_new_dtype(converter, param, dtype)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """It becomes just what `quantize` makes. A model that is marked cannot be cast or train."""
        del model.hf_quantizer, model.quantization_method, model.is_quantized
        config: Any = self.quantization_config
        if getattr(config, "attention", False):
            named = _by_path_in_base(model)
            mark_attention(model, (x for path, x in named if path in config.float_attention))
        _describe(model)


def _is_packed(name: str, x: Any) -> bool:
    """For a tensor, or for the slice that stands for one in a file of safetensors."""
    if not name.endswith("weight"):
        return False
    if hasattr(x, "get_dtype"):
        return bool(x.get_dtype() == "U8" and x.get_shape()[2:] == [16, 4])
    return isinstance(x, Tensor) and x.dtype is torch.uint8 and x.shape[2:] == (16, 4)


_their_load = modeling_utils.convert_and_load_state_dict_in_model  # type: ignore[attr-defined]
_their_set = core_model_loading.set_param_for_module
_their_from_pretrained = vars(PreTrainedModel)["from_pretrained"].__func__


@wraps(_their_load)
def _load(model: Any, state_dict: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
    if any(_is_packed(*x) for x in state_dict.items()):
        if "disk" in (load_config.device_map or {}).values():
            raise ValueError(
                "This checkpoint is in int8, which cannot be offloaded to disk. Load it without "
                "device_map: its file is mapped, so it is read as it is needed."
            )
        if not isinstance(load_config.hf_quantizer, (Int8Quantizer, type(None))):
            raise ValueError("This checkpoint is in int8. Load it without a quantization_config.")
    elif not int8_weights(model):
        return _their_load(model, state_dict, load_config, *args, **kwargs)
    quantizer = load_config.hf_quantizer or Int8Quantizer(Int8Config())
    load_config = replace(load_config, hf_quantizer=quantizer)
    return _their_load(model, state_dict, load_config, *args, **kwargs)


@wraps(_their_set)
def _set(model: Any, target_name: str, param_value: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers gets a weight of the true shape, and judges a mismatch as it does for floats."""
    path, _, name = target_name.rpartition(".")
    layer, value = model.get_submodule(path), param_value
    old = layer._parameters.get(name)
    if old is not None and old.dim() == 2 and _is_packed(name, value):
        transposed = isinstance(layer, Conv1D)
        sizes = stored_sizes(value) or tuple(old.shape[::-1] if transposed else old.shape)
        plan = model._get_dtype_plan(model.config.dtype)
        dtype = next((x for part, x in plan.items() if re.search(part, target_name)), old.dtype)
        value = Int8Weight.restored(value, dtype, sizes, transposed)
        if name != "weight" or not (quantized_class(layer) or isinstance(old, Int8Weight)):
            value = value.dequantize()
        elif value.shape == old.shape:
            hold(layer, value)
    elif isinstance(old, Int8Weight) and value.shape == old.shape:
        value = old.copy_(value)  # An adapter's file may have the floats of an embedding.
    return _their_set(model, target_name, value, *args, **kwargs)


@wraps(_their_from_pretrained)
def from_pretrained(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    loaded = _their_from_pretrained(cls, *args, **kwargs)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    if quantized_layers(model):
        _describe(model)
        route_model(model, Acceleration(type(model).__name__), skip_padding=False)
    return loaded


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
        attention = any(map(is_marked, model.modules()))
        model.config.quantization_config = Int8Config(METHOD, attention, left).to_dict()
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
PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[assignment]
modeling_utils.convert_and_load_state_dict_in_model = _load  # type: ignore[attr-defined]
core_model_loading.set_param_for_module = _set
