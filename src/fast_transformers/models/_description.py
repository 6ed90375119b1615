"""A tree of modules as JSON, and back.

A module is described by its class, its attributes, its tensors and its children, so a model that
was changed after it was built comes back as it was saved. Classes and functions go by names from
fixed tables: a file can make nothing be imported, and no constructor run.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._layers.blocks import swiglu
from .._support.options import plain
from .._support.torch_internals.modules import has_hooks
from ..attention_registry import AttentionRegistry
from ..events import EventDispatcher
from ..feature_maps.base import elu_feature_map

_ACTIVATIONS = "ELU GELU LeakyReLU Mish ReLU ReLU6 SELU SiLU Sigmoid Softplus Tanh"
_LAYERS = "Conv1d Dropout Embedding GroupNorm Identity LayerNorm Linear RMSNorm"
_CONTAINERS = "ModuleDict ModuleList Sequential"
_FUNCTIONAL = "celu elu gelu hardswish leaky_relu mish relu relu6 selu sigmoid silu softplus tanh"
_FUNCTIONS = {
    **{name: getattr(nn.functional, name) for name in _FUNCTIONAL.split()},
    **{f"torch.{name}": getattr(torch, name) for name in ("exp", "relu", "sigmoid", "tanh")},
    "swiglu": swiglu,
    "elu_plus_one": elu_feature_map(1).activation_function,
}
# What every module has, and a random feature map's record of calls that await their backward.
_NOT_ATTRIBUTES = {*vars(nn.Module()), "_history"}
_INSTEAD = "Save the model's state_dict instead, and build it in code."


def _classes(model: type) -> dict[str, type]:
    """Some of torch's modules, the library's, registered attention types, and the model's own."""
    known = {f"nn.{x}": getattr(nn, x) for x in f"{_ACTIVATIONS} {_LAYERS} {_CONTAINERS}".split()}
    ours = (x for x in _descendants(nn.Module) if x.__module__.startswith("fast_transformers."))
    known |= {kind.__name__: kind for kind in ours}
    known |= {f"attention:{name}": AttentionRegistry[name][0] for name in AttentionRegistry.keys}
    return known | {"LanguageModel": model, model.__name__: model}


def _descendants(kind: type[nn.Module]) -> Iterator[type[nn.Module]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


class Describer:
    """Describes modules, and gathers their `tensors`. A shared one is kept once."""

    def __init__(self, model: type) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._tensor_names: dict[int, str] = {}
        self._class_names = {kind: name for name, kind in _classes(model).items()}
        self._class_names[model] = model.__name__

    def module(self, module: nn.Module, path: str) -> dict[str, Any]:
        kind, where = type(module), path.rstrip(".") or "The model"
        if kind not in self._class_names:
            raise ValueError(
                f"{where} is a {kind.__module__}.{kind.__name__}, but only the library's classes, "
                f"registered attention types and torch's basic layers can be saved. {_INSTEAD}"
            )
        if has_hooks(module):
            raise ValueError(f"{where} has a hook, which cannot be saved. Remove it first.")
        state = module.__getstate__()
        attributes = {name: x for name, x in state.items() if name not in _NOT_ATTRIBUTES}
        if patched := [name for name in attributes if _is_method(kind, name)]:
            raise ValueError(f"{path}{patched[0]} is patched, which cannot be saved. {_INSTEAD}")
        parts = {
            "attributes": self._values(attributes, path),
            "parameters": self._values(module._parameters, path),
            "buffers": self._values(module._buffers, path),
            "unlisted_buffers": sorted(module._non_persistent_buffers_set),
            "children": {
                name: None if child is None else self.module(child, f"{path}{name}.")
                for name, child in module._modules.items()
            },
        }
        return {"class": self._class_names[kind]} | {key: x for key, x in parts.items() if x}

    def _values(self, values: dict[str, Any], path: str) -> dict[str, Any]:
        return {name: self._value(x, f"{path}{name}") for name, x in values.items()}

    def _value(self, value: Any, path: str) -> Any:
        if type(value) in (Tensor, nn.Parameter) and not value.is_meta:
            return self._tensor(value, path)
        value = value if isinstance(value, Tensor) else plain(value)
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, (list, tuple)):
            items = [self._value(x, f"{path}.{i}") for i, x in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if type(value) is dict and all(isinstance(key, str) for key in value):
            return {"dict": self._values(value, f"{path}.")}
        if type(value) is EventDispatcher:
            keys = (key for key, known in EventDispatcher._by_key.items() if known is value)
            return {"dispatcher": next(keys, None)}
        for name, function in _FUNCTIONS.items():
            if value is function:
                return {"function": name}
        raise ValueError(f"{path} is {value!r:.80}, which cannot be saved. {_INSTEAD}")

    def _tensor(self, x: Tensor, path: str) -> dict[str, Any]:
        name = self._tensor_names.setdefault(id(x), path)
        self.tensors[name] = x
        description: dict[str, Any] = {"tensor": name, "shape": list(x.shape)}
        if isinstance(x, nn.Parameter):
            description["trainable"] = x.requires_grad
        return description


class Rebuilder:
    """Makes the modules of a description, and notes which `tensors` they took from `weights`."""

    def __init__(self, model: type, weights: dict[str, Tensor], dtype: torch.dtype | None) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._classes, self._weights, self._dtype = _classes(model), weights, dtype

    def module(self, description: dict[str, Any]) -> nn.Module:
        kind: Any = self._classes.get(description["class"])
        if kind is None:
            raise ValueError(
                f"The model has a {description['class']!r}, which is unknown here. Import your "
                "own attention types first, and load a subclass through its own from_pretrained."
            )
        state, checks = vars(nn.Module()), getattr(kind, "_option_checks", {})
        for name, value in self._values(description.get("attributes", {})).items():
            if name in _NOT_ATTRIBUTES or _is_method(kind, name):
                raise ValueError(f"The config sets {name} of a {kind.__name__}, which it may not.")
            is_option = name in checks and value is not None
            state[name] = checks[name](name, value) if is_option else value
        state["_parameters"] |= self._values(description.get("parameters", {}))
        state["_buffers"] |= self._values(description.get("buffers", {}))
        state["_non_persistent_buffers_set"] |= set(description.get("unlisted_buffers", ()))
        for name, child in description.get("children", {}).items():
            state["_modules"][name] = None if child is None else self.module(child)
        module: nn.Module = kind.__new__(kind)
        # As for a pickle, so that options which came later get their defaults.
        module.__setstate__(state)
        return module

    def _values(self, descriptions: dict[str, Any]) -> dict[str, Any]:
        return {name: self._value(x) for name, x in descriptions.items()}

    def _value(self, description: Any) -> Any:
        match description:
            case None | bool() | int() | float() | str():
                return description
            case list():
                return [self._value(x) for x in description]
            case {"tuple": items}:
                return tuple(self._value(x) for x in items)
            case {"dict": items}:
                return self._values(items)
            case {"dispatcher": key}:
                return EventDispatcher() if key is None else EventDispatcher.get(key)
            case {"function": name} if name in _FUNCTIONS:
                return _FUNCTIONS[name]
            case {"tensor": name, "shape": shape}:
                return self._tensor(name, shape, description.get("trainable"))
        raise ValueError(f"The config holds {description!r:.80}, which is unknown here.")

    def _tensor(self, name: str, shape: list[int], trainable: bool | None) -> Tensor:
        x = self._weights.get(name)
        if x is None or list(x.shape) != shape:
            found = "missing" if x is None else tuple(x.shape)
            raise ValueError(f"The weight {name} is {found}, but the config says {tuple(shape)}.")
        if name not in self.tensors:
            x = x.to(self._dtype if self._dtype and x.is_floating_point() else x.dtype, copy=True)
            self.tensors[name] = x if trainable is None else nn.Parameter(x, trainable)
        return self.tensors[name]


def _is_method(kind: type, name: str) -> bool:
    return callable(getattr(kind, name, None))
