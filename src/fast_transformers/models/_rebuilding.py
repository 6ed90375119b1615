"""The modules of a description: first without memory, and then with their weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._layers.convolution import ShortConvolution
from .._layers.quantized import Quantized
from .._support.int8_mark import MARK
from ..events import EventDispatcher
from . import _saved_names

#: What every module has, and what the library's keep for themselves.
NOT_ATTRIBUTES = {*vars(nn.Module()), "_history", "_decoder", "_passes", "_warned_of_leak", MARK}


def is_method(kind: type, name: str) -> bool:
    return callable(getattr(kind, name, None))


def parts(module: nn.Module) -> dict[str, Any]:
    """Its attributes, tensors and children. A public name stands for each of its private ones."""
    public = getattr(module, "_saved_as", {})
    own = {public.get(x, x): value for x, value in vars(module).items() if x not in NOT_ATTRIBUTES}
    found: dict[str, Any] = own | module._parameters | module._buffers | module._modules
    if isinstance(module, Quantized) and (weight := found.pop("weight", None)) is not None:
        found |= {"packed": weight.packed, "like": weight.like}
    return found


class _WithoutInit(TorchFunctionMode):
    """On the meta device, `normal_` imports torch's compiler, which holds over 100 MiB."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kwargs["tensor"] if func is nn.init.normal_ else func(*args, **kwargs or {})


class Rebuilder:
    def __init__(self, model: type) -> None:
        self._constructed = _saved_names.constructed(model)
        self._classes = self._constructed | _saved_names.users(model)
        self._classes["version 1: ShortConvolution"] = ShortConvolution
        self._names: dict[Tensor, str] = {}  # Of the tensors that are not stored under their path.
        self._named: dict[str, Tensor] = {}

    def base(self, kind: type) -> type:
        """The class whose constructor runs."""
        return next(x for x in kind.__mro__ if x in self._constructed.values() or x is nn.Module)

    def module(self, description: dict[str, Any]) -> nn.Module:
        """On the meta device."""
        kind: Any = self._classes.get(description["class"])
        if kind is None:
            raise ValueError(
                f"The model has a {description['class']!r}, which is unknown here. Import your "
                "own attention types first, and load a subclass through its own from_pretrained."
            )
        module: Any = kind.__new__(kind)
        options = {name: self._value(x) for name, x in description.get("options", {}).items()}
        if isinstance(feature_map := options.get("feature_map"), nn.Module):
            options["feature_map"] = lambda _: feature_map
        base: Any = self.base(kind) if "options" in description else nn.Module
        with torch.device("meta"), _WithoutInit():
            base.__init__(module, **options)
        for path, change in description.get("changes", {}).items():
            owner, _, name = path.rpartition(".")
            self._change(module.get_submodule(owner), name, change)
        # As for a pickle, so that options which came later get their defaults.
        module.__setstate__(dict(vars(module)))
        return module  # type: ignore[no-any-return]

    def _change(self, module: Any, name: str, change: Any) -> None:
        name = {x: own for own, x in getattr(module, "_saved_as", {}).items()}.get(name, name)
        if name in NOT_ATTRIBUTES or is_method(type(module), name):
            raise ValueError(
                f"The config sets {name} of a {type(module).__name__}, which it may not."
            )
        value = None if change == {"deleted": True} else self._value(change)
        tables = vars(module), module._parameters, module._buffers, module._modules
        home = next((table for table in tables if name in table), tables[0])
        if isinstance(value, nn.Module):
            table = module._modules
        elif isinstance(value, Tensor):
            is_buffer, is_parameter = "buffer" in change, isinstance(value, nn.Parameter)
            table = (
                module._buffers if is_buffer else module._parameters if is_parameter else tables[0]
            )
            unlisted = module._non_persistent_buffers_set
            unlisted.add(name) if change.get("buffer") is False else unlisted.discard(name)
        else:
            check = getattr(module, "_option_checks", {}).get(name)
            table = home if value is None else tables[0]
            value = value if value is None or check is None else check(name, value)
        if table is not home or change == {"deleted": True}:
            home.pop(name, None)
        if change != {"deleted": True}:
            table[name] = value

    def _value(self, description: Any) -> Any:
        match description:
            case None | bool() | int() | float() | str():
                return description
            case list():
                return [self._value(x) for x in description]
            case {"tuple": items}:
                return tuple(self._value(x) for x in items)
            case {"dict": items}:
                return {name: self._value(x) for name, x in items.items()}
            case {"dispatcher": key}:
                return EventDispatcher() if key is None else EventDispatcher.get(key)
            case {"function": name} if name in _saved_names.FUNCTIONS:
                return _saved_names.FUNCTIONS[name]
            case {"class": _}:
                return self.module(description)
            case {"tensor": name, "shape": shape}:
                x = torch.empty(shape, device="meta")
                x = nn.Parameter(x, description["trainable"]) if "trainable" in description else x
                self._names[x] = name
                return x
        raise ValueError(f"The config holds {description!r:.80}, which is unknown here.")

    def fill(
        self, model: nn.Module, weights: dict[str, Tensor], dtype: torch.dtype | None
    ) -> set[str]:
        """Gives each tensor its value, without a copy. Returns the names that were used."""

        def filled(value: Any, path: str) -> Any:
            if type(value) in (list, tuple):
                return type(value)(filled(x, path) for x in value)
            if type(value) is dict:
                return {name: filled(x, f"{path}{name}") for name, x in value.items()}
            if not isinstance(value, Tensor):
                return value
            name = self._names.get(value, path)
            x = weights.get(name)
            # The shape of packed bytes depends on their format, and `settle` checks it.
            if x is None or (x.shape != value.shape and not path.endswith(".packed")):
                found = "missing" if x is None else tuple(x.shape)
                raise ValueError(
                    f"The weight {name} is {found}, but the config says {tuple(value.shape)}."
                )
            if name not in self._named:
                x = x.to(dtype if dtype and x.is_floating_point() else x.dtype)
                is_parameter = isinstance(value, nn.Parameter)
                self._named[name] = nn.Parameter(x, value.requires_grad) if is_parameter else x
            return self._named[name]

        for path, module in list(model.named_modules()):
            own = {name: x for name, x in vars(module).items() if name not in NOT_ATTRIBUTES}
            for table, part in (
                (vars(module), own),
                *((x, x) for x in (module._parameters, module._buffers)),
            ):
                table.update(filled(dict(part), f"{path}." if path else ""))
        for module in model.modules():
            if isinstance(module, Quantized):
                module.settle()
        return set(self._named)


def from_version_1(node: dict[str, Any] | None) -> dict[str, Any] | None:
    """It listed every attribute of every module: all are changes, to a module without options."""
    if node is None:
        return None
    unlisted = node.get("unlisted_buffers", ())
    buffers = node.get("buffers", {})
    changes = node.get("attributes", {}) | node.get("parameters", {})
    changes |= {name: x and x | {"buffer": name not in unlisted} for name, x in buffers.items()}
    changes |= {name: from_version_1(x) for name, x in node.get("children", {}).items()}
    name = node["class"].replace("ShortConvolution", "version 1: ShortConvolution")
    return {"class": name, "changes": changes}
