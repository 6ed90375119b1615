"""Whatever another library saves of an int8 model can be loaded again, or nothing is written.

A layer does not know the models that hold it, and they write their config before they ask it for
anything. So their classes' methods look for int8 layers first. Without one, they do as they did.
"""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any, NoReturn

from torch import nn
from torch.nn.utils.weight_norm import WeightNorm

from .._layers.quantized import REPLACED, Quantized
from .._layers.quantized_weight import Int8Weight, refuse
from .._support.imports import after_import
from .._support.torch_internals.exporting import hide_from_traces


def refuse_to_save(name: str, reason: str) -> NoReturn:
    raise RuntimeError(
        f"{name} is quantised, and {reason}, so nothing was written. Keep it in floats with "
        "quantize(model, exclude=[name]), or save the state_dict, which a quantised model loads."
    )


def int8_weights(model: nn.Module) -> dict[str, Int8Weight]:
    named = model.named_parameters(remove_duplicate=False)
    return {name: x for name, x in named if isinstance(x, Int8Weight)}


def _check_first(kind: type, method: str, check: Callable[[Any], None]) -> None:
    theirs = getattr(kind, method)

    @wraps(theirs)
    def checked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        check(self)
        return theirs(self, *args, **kwargs)

    setattr(kind, method, checked)


def _is_all_floats(model: Any) -> None:
    for name in int8_weights(model) if isinstance(model, nn.Module) else ():
        refuse_to_save(name, f"{type(model).__name__}.from_pretrained builds it in floats")


def _is_floats_outside_transformers(model: nn.Module) -> None:
    named = model.named_modules(remove_duplicate=False)
    inside = tuple(f"{name}." for name, x in named if hasattr(type(x), "base_model_prefix"))
    for name in int8_weights(model):
        if not name.startswith(inside):
            refuse_to_save(name, "sentence-transformers builds it in floats")


def _meet_transformers(module: ModuleType) -> None:
    try:
        from . import _quantizer  # noqa: F401 (importing it registers it)
    except (ImportError, AttributeError):  # A release that we do not know must still import.
        _check_first(module.PreTrainedModel, "save_pretrained", _is_all_floats)


def _meet_the_hub(module: ModuleType) -> None:
    _check_first(module.ModelHubMixin, "save_pretrained", _is_all_floats)


def _meet_sentence_transformers(module: ModuleType) -> None:
    for name in "SentenceTransformer", "CrossEncoder", "SparseEncoder":
        if hasattr(kind := getattr(module, name, object), "save"):
            _check_first(kind, "save", _is_floats_outside_transformers)


hide_from_traces(Int8Weight)  # A trace has the bytes as constants.
# It takes the weight out of `_parameters` before it calls anything that could refuse.
_check_first(WeightNorm, "apply", lambda x: refuse(REPLACED) if isinstance(x, Quantized) else None)
after_import("transformers.modeling_utils", _meet_transformers)
after_import("huggingface_hub.hub_mixin", _meet_the_hub)
after_import("sentence_transformers", _meet_sentence_transformers)
