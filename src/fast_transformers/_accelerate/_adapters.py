"""What PEFT trains or saves of an int8 model's own layers, it gets in floats."""

import inspect
import sys
from contextlib import suppress
from copy import deepcopy
from functools import wraps
from typing import Any

from torch import nn

from .._layers.quantized import Quantized
from .._layers.quantized_weight import Int8Weight
from .._support.imports import after_import
from ._saves import int8_weights


def _save_floats(peft: Any) -> None:
    """PEFT saves the base's embeddings beside an adapter on them, in case they were resized.

    Rounded ones would overwrite a float base's, so they are left out unless they are needed. Then
    they are floats, which fit a base of any kind.
    """
    theirs = peft.get_peft_model_state_dict

    @wraps(theirs)
    def in_floats(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = theirs(model, *args, **kwargs)
        weights = {x.data_ptr(): x for x in int8_weights(model).values()}
        if found := [name for name, x in state.items() if weights and x.data_ptr() in weights]:
            given = inspect.signature(theirs).bind(model, *args, **kwargs).arguments
            is_needed = given.get("save_embedding_layers") is True or _may_be_resized(model)
            for name in found:
                weight = weights[state.pop(name).data_ptr()]
                state |= {name: weight.dequantize()} if is_needed else {}
        return state

    peft.get_peft_model_state_dict = peft.peft_model.get_peft_model_state_dict = in_floats


def _may_be_resized(model: Any) -> bool:
    """Whether the vocabulary is not known to be that of the checkpoint that the model came from."""
    try:
        if not (source := model.config.name_or_path):
            return False
        first = type(model.config).from_pretrained(source, local_files_only=True)
        return bool(first.get_text_config().vocab_size != model.config.get_text_config().vocab_size)
    except (AttributeError, OSError, ValueError):
        return True


def _transpose_frozen(peft: Any) -> None:
    """PEFT makes a Parameter with a gradient of a transposed Parameter, as in DoRA on a Conv1D."""
    theirs = peft.utils.other.transpose

    @wraps(theirs)
    def transpose(weight: Any, fan_in_fan_out: bool) -> Any:
        is_ours = fan_in_fan_out and isinstance(weight, Int8Weight)
        return weight.t() if is_ours else theirs(weight, fan_in_fan_out)

    for name, module in list(sys.modules.items()):
        if name.startswith("peft.") and vars(module).get("transpose") is theirs:
            vars(module)["transpose"] = transpose


def _train_floats(peft: Any) -> None:
    """Each adapter trains a copy of the `modules_to_save`, such as a classifier."""
    wrapper = peft.utils.ModulesToSaveWrapper
    theirs = wrapper.update

    @wraps(theirs)
    def update(self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        is_copied = not (args or kwargs.get("tied_module") or adapter_name in self.modules_to_save)
        if is_copied and int8_weights(self.original_module):
            self.modules_to_save[adapter_name] = _copy_in_floats(self.original_module)
        return theirs(self, adapter_name, *args, **kwargs)

    wrapper.update = update


def _copy_in_floats(module: nn.Module) -> nn.Module:
    weights = int8_weights(module).values()
    copy = deepcopy(module, {id(x): nn.Parameter(x.dequantize()) for x in weights})
    for layer in copy.modules():
        if isinstance(layer, Quantized):
            bases: Any = type(layer).__bases__
            layer.__class__ = next(x for x in bases if not issubclass(x, Quantized))
    return copy


def _meet_peft(peft: Any) -> None:
    with suppress(AttributeError):  # A release that we do not know must still import.
        _save_floats(peft)
        _train_floats(peft)
        _transpose_frozen(peft)


after_import("peft", _meet_peft)
