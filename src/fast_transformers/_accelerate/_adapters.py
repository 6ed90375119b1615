"""What PEFT trains or saves of an int8 model's own layers, it gets in floats."""

from contextlib import suppress
from copy import deepcopy
from functools import wraps
from typing import Any

from torch import nn

from .._layers.quantized import Quantized
from .._support.imports import after_import
from ._saves import int8_weights


def _save_floats(peft: Any) -> None:
    """An adapter's file may hold the base's embeddings. As floats, they fit a base of any kind."""
    theirs = peft.get_peft_model_state_dict

    @wraps(theirs)
    def in_floats(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = theirs(model, *args, **kwargs)
        weights = {x.data_ptr(): x for x in int8_weights(model).values()}
        for name, x in state.items() if weights else ():
            state[name] = weights[x.data_ptr()].dequantize() if x.data_ptr() in weights else x
        return state

    peft.get_peft_model_state_dict = peft.peft_model.get_peft_model_state_dict = in_floats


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
            layer.__class__ = type(layer).__bases__[-1]
    return copy


def _meet_peft(peft: Any) -> None:
    with suppress(AttributeError):  # A release that we do not know must still import.
        _save_floats(peft)
        _train_floats(peft)


after_import("peft", _meet_peft)
