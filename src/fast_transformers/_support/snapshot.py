"""Noticing, in microseconds, that anything in a whole model has been set."""

from collections.abc import Iterable, Iterator, Mapping, MutableSequence, MutableSet
from dataclasses import is_dataclass
from itertools import chain
from operator import is_, methodcaller
from types import SimpleNamespace
from typing import Any

from torch import nn

from .torch_internals.modules import dict_versions

_BOOKKEEPING = frozenset(vars(nn.Module()))
#: What can be edited in place.
CONTAINERS = Mapping, MutableSequence, MutableSet


def held_by(module: nn.Module) -> dict[str, Any]:
    """Its attributes, apart from those that every module has."""
    return {name: x for name, x in vars(module).items() if name not in _BOOKKEEPING}


def within(values: Iterable[Any]) -> Iterator[Any]:
    """The values, and at any depth what containers and records among them hold. Each comes once."""
    pending, seen = list(values), set()
    for x in pending:
        if id(x) in seen:
            continue
        seen.add(id(x))
        yield x
        if isinstance(x, (*CONTAINERS, tuple)):
            pending += x.values() if isinstance(x, Mapping) else x
        elif isinstance(x, SimpleNamespace) or is_dataclass(type(x)):
            pending.append(getattr(x, "__dict__", None))


def _versions_see_attributes() -> bool:
    """Some releases of Python count no change to an object's dict when an attribute is set."""
    owner: Any = type("Owner", (), {})()
    owner.name = 0
    before = dict_versions([vars(owner)])
    owner.name = 1
    return dict_versions([vars(owner)]) != before


class Memo:
    """What a module keeps only to be faster. Its coming or going is no change to that module."""


class Snapshot:
    """Tells whether some containers still hold the very objects that they did."""

    # Each step pushes a model's objects out of the caches, and a version is the least to fetch.
    _by_version = _versions_see_attributes()

    def __init__(self, containers: Iterable[Any]) -> None:
        containers = list(containers)
        self._empty = [x for x in containers if not x]  # Most are, and that is the least to ask.
        containers = list(filter(None, containers))
        self._dicts = [x for x in containers if isinstance(x, dict)]
        self._versions = dict_versions(self._dicts)
        self._contents, self._essence = self._read(), self._without_memos()
        self._others = [(x, _entries(x)) for x in containers if not isinstance(x, dict)]

    def _read(self) -> list[Any]:
        """Every key and value. `gc.get_referents` is faster, but misses some in Python 3.13."""
        values = map(methodcaller("values"), self._dicts)
        return list(chain.from_iterable(chain(self._dicts, values)))

    def _without_memos(self) -> list[Any]:
        # Each is copied first, since another thread may add one meanwhile.
        items = (item for x in self._dicts for item in list(x.items()))
        return [x for item in items if Memo not in type(item[1]).__mro__ for x in item]

    def holds(self) -> bool:
        if any(self._empty):
            return False
        for container, entries in self._others:  # They keep no version.
            if not _are_same(_entries(container), entries):
                return False
        versions = dict_versions(self._dicts)
        if self._by_version and versions == self._versions:
            return True
        # A dict may have been set to what it held, or set and then set back.
        contents = self._read()
        holds = _are_same(contents, self._contents) or _are_same(
            self._without_memos(), self._essence
        )
        if holds:
            self._versions, self._contents = versions, contents
        return holds


def _entries(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, Mapping) else [*container]


def _are_same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))
