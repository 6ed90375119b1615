"""A tree of modules as JSON: public classes, their constructors' options, and later changes.

    {"class": "AttentionLayer", "options": {"attention": {"class": ...}, "d_model": 64, ...},
     "changes": {"query_projection.bias": null}}

The changes are whatever tells the model from the one that those options build, by its path. Each
tensor is stored under its path, unless a change names another.
"""

import inspect
from typing import Any

from torch import Tensor, nn

from .._layers.quantized import Quantized
from .._support.options import plain
from .._support.torch_internals.modules import has_hooks
from ..events import EventDispatcher
from . import _saved_names
from ._rebuilding import Rebuilder, is_method, parts

_INSTEAD = "Save the model's state_dict instead, and build it in code."
_ABSENT = object()


class Describer:
    """Describes modules, and gathers their `tensors`. A shared one is kept once."""

    def __init__(self, model: type) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._tensor_names: dict[int, str] = {}
        self._rebuilder = Rebuilder(model)
        known = _saved_names.users(model) | _saved_names.constructed(model)
        self._class_names = {kind: name for name, kind in known.items()} | {model: model.__name__}

    def module(self, module: nn.Module, path: str = "") -> dict[str, Any]:
        outline = self._outline(module, path)
        changes = self._changes(module, self._rebuilder.module(outline), path, "")
        return outline | ({"changes": changes} if changes else {})

    def _outline(self, module: nn.Module, path: str) -> dict[str, Any]:
        kind = type(module)
        if kind not in self._class_names:
            raise ValueError(
                f"{path.rstrip('.')} is a {kind.__module__}.{kind.__name__}, but only the "
                "library's classes, registered attention types and torch's basic layers can be "
                f"saved. {_INSTEAD}"
            )
        children = {id(x): name for name, x in module.named_children()}
        given: dict[str, Any] = getattr(module, "_saved_options", dict)()
        options: dict[str, Any] = {}
        for name, parameter in inspect.signature(self._rebuilder.base(kind)).parameters.items():
            value = given.get(name, getattr(module, name, parameter.default))
            if name == "bias" and not isinstance(value, (bool, str)):
                value = value is not None
            if inspect.ismethod(value):  # As `modules` is, for a container.
                continue
            if value is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                value = 1  # A size that is not kept. The changes will put it right.
            if name == "layers":
                options[name] = [
                    self._outline(x, f"{path}layers.{i}.") for i, x in enumerate(value)
                ]
            elif isinstance(value, nn.Module):
                options[name] = self._outline(value, f"{path}{children[id(value)]}.")
            elif not isinstance(value, Tensor) and name not in ("device", "dtype"):
                is_default = value is parameter.empty or _same(value, parameter.default)
                options |= {} if is_default else {name: self._value(value, path + name)}
        return {"class": self._class_names[kind], "options": options}

    def _changes(self, module: nn.Module, built: nn.Module, root: str, path: str) -> dict[str, Any]:
        if has_hooks(module):
            where = (root + path).rstrip(".") or "The model"
            raise ValueError(f"{where} has a hook, which cannot be saved. Remove it first.")
        ours, theirs = parts(module), parts(built)
        changes = {path + name: {"deleted": True} for name in theirs if name not in ours}
        for name, value in ours.items():
            other, place = theirs.get(name, _ABSENT), root + path + name
            if name not in module._modules and is_method(type(module), name):
                raise ValueError(f"{place} is patched, which cannot be saved. {_INSTEAD}")
            if isinstance(value, nn.Module) and type(value) is type(other):
                changes |= self._changes(value, other, root, f"{path}{name}.")
            elif isinstance(value, nn.Module):
                changes[path + name] = self.module(value, f"{place}.")
            elif isinstance(value, Tensor):
                found = self._value(value, place) | _role(module, name)
                if not isinstance(other, Tensor) or found != _tensor(other, place) | _role(
                    built, name
                ):
                    changes[path + name] = found
            elif not _same(value, other):
                changes[path + name] = self._value(value, place)
        return changes

    def _value(self, value: Any, path: str) -> Any:
        if type(value) in (Tensor, nn.Parameter) and not value.is_meta:
            name = self._tensor_names.setdefault(id(value), path)
            self.tensors[name] = value
            return _tensor(value, name)
        value = value if isinstance(value, Tensor) else plain(value)
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, (list, tuple)):
            items = [self._value(x, f"{path}.{i}") for i, x in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if type(value) is dict and all(isinstance(key, str) for key in value):
            return {"dict": {key: self._value(x, f"{path}.{key}") for key, x in value.items()}}
        if type(value) is EventDispatcher:
            return {"dispatcher": _key(value)}
        for name, function in _saved_names.FUNCTIONS.items():
            if value is function:
                return {"function": name}
        raise ValueError(f"{path} is {value!r:.80}, which cannot be saved. {_INSTEAD}")


def _same(value: Any, other: Any) -> bool:
    """False also where that is hard to tell, which only lists one more change."""
    if isinstance(value, EventDispatcher) and isinstance(other, (str, EventDispatcher)):
        return _key(value) == _key(EventDispatcher.get(other))
    if isinstance(value, (list, tuple, dict)):
        return (
            type(value) is type(other)
            and repr(value) == repr(other)
            and "tensor" not in repr(value)
        )
    return type(value) is type(other) and bool(value == other)


def _key(dispatcher: EventDispatcher) -> str | None:
    return next(
        (key for key, known in EventDispatcher._by_key.items() if known is dispatcher), None
    )


def _tensor(x: Tensor, name: str) -> dict[str, Any]:
    trainable = {"trainable": x.requires_grad} if isinstance(x, nn.Parameter) else {}
    return {"tensor": name, "shape": list(x.shape), **trainable}


def _role(module: nn.Module, name: str) -> dict[str, bool]:
    """For a buffer, whether the state_dict lists it."""
    if isinstance(module, Quantized) and name in ("packed", "like"):
        return {"buffer": name == "packed"}
    return (
        {"buffer": name not in module._non_persistent_buffers_set}
        if name in module._buffers
        else {}
    )
