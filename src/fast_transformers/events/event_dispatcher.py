"""Delivers events to the handlers that listen for them."""

from collections.abc import Callable
from typing import Any, ClassVar

from .event import Event
from .filters import EventFilter, _as_filter, _FilterLike


class EventDispatcher:
    """Calls handlers synchronously, in the order in which they started to listen.

    A copied model keeps its dispatcher. A pickled one refers to its dispatcher by key and leaves
    the handlers behind.
    """

    _by_key: ClassVar[dict[str, "EventDispatcher"]] = {}

    def __init__(self) -> None:
        self._listeners: dict[Callable[[Any], object], EventFilter] = {}

    @classmethod
    def get(cls, key: "str | EventDispatcher" = "") -> "EventDispatcher":
        """The one dispatcher of that name ("" is the global one), or the dispatcher passed."""
        if isinstance(key, EventDispatcher):
            return key
        if key not in cls._by_key:
            cls._by_key[key] = cls()
        return cls._by_key[key]

    def listen(self, event_filter: _FilterLike, event_handler: Callable[[Any], object]) -> None:
        """Call the handler for events of a class, or that a predicate accepts.

        A handler has one filter: listening again replaces it.
        """
        if not callable(event_handler):
            raise TypeError(f"event_handler is {event_handler!r}, but must be callable.")
        self._listeners[event_handler] = _as_filter(event_filter)

    def remove(self, event_handler: Callable[[Any], object]) -> None:
        """Stop calling the handler, if it listens."""
        self._listeners.pop(event_handler, None)

    def clear(self) -> None:
        """Remove all handlers."""
        self._listeners.clear()

    def dispatch(self, event: Event) -> None:
        """Hand the event to each handler whose filter accepts it."""
        for handler in list(self._listeners):
            # An earlier handler may have removed this one.
            accepts = self._listeners.get(handler)
            if accepts is not None and accepts(event):
                handler(event)

    def _wants(self, kind: type[Event], source: object) -> bool:
        """Whether anybody could receive such an event. Modules make none otherwise."""
        if type(self).dispatch is not EventDispatcher.dispatch:
            return True
        if not self._listeners:
            return False
        return any(accepts._may_accept(kind, source) for accepts in self._listeners.values())

    def __deepcopy__(self, memo: dict[int, object]) -> "EventDispatcher":
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Idiap's library pickles the listeners too, with bare predicates among their filters.
        listeners = {handler: _as_filter(one) for handler, one in state["_listeners"].items()}
        vars(self).update(state, _listeners=listeners)

    def __reduce__(self) -> tuple[Any, ...]:
        for key, dispatcher in self._by_key.items():
            if dispatcher is self:
                return EventDispatcher.get, (key,)
        return object.__new__, (type(self),), {**vars(self), "_listeners": {}}
