"""Registration that reads a class's options from its constructor, so that each is stated once."""

import inspect
import types
import typing
from collections import abc
from typing import Any

from ..events import EventDispatcher
from .registry import Registry
from .spec import Bool, Callable, EventDispatcherInstance, Float, Int, Optional, Spec

_NOT_OPTIONS = ("self", "eps", "other_attention")
_SIZES = ("model_dimensions", "n_heads", "query_dimensions", "value_dimensions")
_ANYTHING = Spec(lambda value: value, "Anything")
_SPECS: dict[Any, Spec] = {
    int: Int,
    float: Float,
    bool: Bool,
    abc.Callable: Callable,
    EventDispatcher: EventDispatcherInstance,
}


def register_class(registry: Registry, key: str, attention: Any, **defaults: Any) -> None:
    """Register `attention` with one option per constructor argument.

    The annotation gives the spec, and a default makes it Optional. `defaults` are for options
    whose default in a builder differs from that of the constructor.
    """
    annotations = typing.get_type_hints(attention.__init__)
    options, own_defaults = [], set()
    for name, parameter in inspect.signature(attention.__init__).parameters.items():
        if name in _NOT_OPTIONS:
            continue
        if name not in annotations:
            raise TypeError(f"The option {name} of {attention.__name__} needs a type annotation.")
        spec = _spec_for(name, annotations[name])
        default = defaults.get(name, parameter.default)
        wanted = spec if default is parameter.empty or name in _SIZES else Optional(spec, default)
        # Types that share an option share its spec, but each keeps its constructor's default.
        known = registry._specs.get(name, wanted)
        shared = known if getattr(known, "_spec", known) in (spec, _ANYTHING) else wanted
        if default is not parameter.empty and shared != Optional(spec, default):
            own_defaults.add(name)
        options.append((name, shared))
    attention._own_defaults = own_defaults
    registry._offer(key, attention, options)


def _spec_for(name: str, annotation: Any) -> Spec:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    for member in typing.get_args(annotation) if is_union else [annotation]:
        if spec := _SPECS.get(typing.get_origin(member) or member):
            return spec
    return _ANYTHING
