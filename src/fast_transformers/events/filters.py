"""Predicates on events, which combine with `&`, `|` and `~`."""

import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import nn

from .event import Event

__all__ = [
    "CallableEventFilter",
    "EventFilter",
    "LayerNameEventFilter",
    "event_class",
    "from_layer",
    "layer_name_contains",
]

_FilterLike: TypeAlias = type[Event] | Callable[[Any], object]


class EventFilter:
    """Says whether a handler wants an event. It also combines with Event classes and callables."""

    def __call__(self, event: Event) -> bool:
        raise NotImplementedError

    def _may_accept(self, kind: type[Event], source: object) -> bool:
        """False only if no such event can pass, which spares its source the making of it."""
        return True

    def __and__(self, other: _FilterLike) -> "EventFilter":
        return _Combined(all, self, other)

    def __rand__(self, other: _FilterLike) -> "EventFilter":
        return _Combined(all, other, self)

    def __or__(self, other: _FilterLike) -> "EventFilter":
        return _Combined(any, self, other)

    def __ror__(self, other: _FilterLike) -> "EventFilter":
        return _Combined(any, other, self)

    def __invert__(self) -> "EventFilter":
        return CallableEventFilter(lambda event: not self(event))


class CallableEventFilter(EventFilter):
    """Any function of an event, as a filter."""

    def __init__(self, event_filter: Callable[[Any], object]) -> None:
        self._event_filter = event_filter

    def __call__(self, event: Event) -> bool:
        return bool(self._event_filter(event))


class LayerNameEventFilter(EventFilter):
    """Events whose source has a dotted name under `root`, as of now, that `name_filter` accepts."""

    def __init__(self, root: nn.Module, name_filter: Callable[[str], object]) -> None:
        self._names = weakref.WeakKeyDictionary({layer: n for n, layer in root.named_modules()})
        self._name_filter = name_filter

    def __call__(self, event: Event) -> bool:
        return self._may_accept(type(event), event.source)

    def _may_accept(self, kind: type[Event], source: object) -> bool:
        name = self._names.get(source) if isinstance(source, nn.Module) else None
        return name is not None and bool(self._name_filter(name))


class _OriginFilter(EventFilter):
    """A test of an event's class and source, which can be answered before the event is made."""

    def __init__(self, test: Callable[[type[Event], object], bool]) -> None:
        self._test = test

    def __call__(self, event: Event) -> bool:
        return self._test(type(event), getattr(event, "source", None))

    def _may_accept(self, kind: type[Event], source: object) -> bool:
        return self._test(kind, source)


class _Combined(EventFilter):
    def __init__(self, combine: Callable[[Any], bool], *operands: _FilterLike) -> None:
        self._combine = combine
        self._operands = [_as_filter(operand) for operand in operands]

    def __call__(self, event: Event) -> bool:
        return self._combine(operand(event) for operand in self._operands)

    def _may_accept(self, kind: type[Event], source: object) -> bool:
        return self._combine(operand._may_accept(kind, source) for operand in self._operands)


def event_class(klass: type[Event]) -> EventFilter:
    """Events that are instances of `klass`."""
    return _OriginFilter(lambda kind, source: issubclass(kind, klass))


def from_layer(layer: object) -> EventFilter:
    """Events whose source is `layer` itself, not a child of it."""
    return _OriginFilter(lambda kind, source: source is layer)


def layer_name_contains(root: nn.Module, name: str) -> EventFilter:
    """Events from the modules of `root` that have `name` in their dotted name."""
    return LayerNameEventFilter(root, lambda dotted: name in dotted)


def _as_filter(event_filter: _FilterLike) -> EventFilter:
    if isinstance(event_filter, EventFilter):
        return event_filter
    if isinstance(event_filter, type) and issubclass(event_filter, Event):
        return event_class(event_filter)
    if callable(event_filter):
        return CallableEventFilter(event_filter)
    raise TypeError(f"event_filter is {event_filter!r}, but must be an Event class or a predicate.")
