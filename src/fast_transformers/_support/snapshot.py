"""Noticing, in microseconds, that anything in a whole model has been set."""

from collections.abc import Iterable, Mapping
from itertools import chain
from operator import is_, methodcaller
from typing import Any

from .torch_internals.modules import dict_versions


def _versions_see_attributes() -> bool:
    """Some releases of Python count no change to an object's dict when an attribute is set."""
    owner: Any = type("Owner", (), {})()
    owner.name = 0
    before = dict_versions([vars(owner)])
    owner.name = 1
    return dict_versions([vars(owner)]) != before


class Snapshot:
    """Tells whether some dicts still hold the very objects that they did."""

    # Each step pushes a model's objects out of the caches, and a version is the least to fetch.
    _by_version = _versions_see_attributes()

    def __init__(self, dicts: Iterable[Mapping[Any, Any]]) -> None:
        self._dicts = list(dicts)
        self._versions = dict_versions(self._dicts)
        self._contents = self._read()

    def _read(self) -> list[Any]:
        """Every key and value. `gc.get_referents` is faster, but misses some in Python 3.13."""
        values = map(methodcaller("values"), self._dicts)
        return list(chain.from_iterable(chain(self._dicts, values)))

    def holds(self) -> bool:
        versions = dict_versions(self._dicts)
        if self._by_version and versions == self._versions:
            return True
        # A dict may have been set to what it held, or set and then set back.
        contents = self._read()
        holds = len(contents) == len(self._contents) and all(map(is_, contents, self._contents))
        if holds:
            self._versions = versions
        return holds
