"""A second tree of modules over a model's weights, which follows what is done to the model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import isroutine
from itertools import count
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._support.plain import has_shipped_forward
from .._support.snapshot import Snapshot, held_by
from .._support.torch_internals.modules import (
    CALL_HOOK_TABLES,
    COMPILED_CALL,
    HOOK_TABLES,
    has_hooks,
    live_hooks,
)
from .._support.torch_internals.tracing import constant_when_compiling, is_exporting
from .calling import lost_in_a_twin

#: The class that the twin of the module at a path has, if that is not the module's own.
Recast = Callable[[nn.Module, tuple[str, ...]], type[nn.Module] | None]

_OWN = "training", "_modules", COMPILED_CALL
_GONE = object()
_VALUES = bool, int, float, str, type(None)
_OPTIONS = *_VALUES, dict, tuple
_Class = TypeVar("_Class", bound=type)
#: By a name, which torch 2.9 can pass out of a graph where it cannot pass an object.
_followers: "WeakValueDictionary[str, Follower]" = WeakValueDictionary()
_names = map(str, count())


def twin_of(parallel: type, role: str = "self") -> Callable[[_Class], _Class]:
    """Declares a class to be the recurrent form of another: in "self" or in "cross" attention."""

    def declare(twin: _Class) -> _Class:
        setattr(parallel, f"_{role}_twin", twin)
        return twin

    return declare


def declared_twin(parallel: type, role: str = "self") -> type[nn.Module] | None:
    """A subclass does not inherit one, since it may compute something else."""
    twin: type[nn.Module] | None = vars(parallel).get(f"_{role}_twin")
    return twin


class _Pair:
    """A module, its twin, and what the twin has taken from it so far."""

    # A pickle may lack these until its first update.
    is_recast = False
    hook_tables: Sequence[Mapping[int, Any]] = ()
    tensors: Mapping[str, Tensor] = {}

    def __init__(self, source: nn.Module, path: tuple[str, ...], training: bool | None) -> None:
        self.source, self.path = source, path
        self.twin = nn.Module()
        self.twin.training = source.training if training is None else training
        self.attributes: dict[str, Any] = {}
        self.modules: dict[str, Any] = {}
        self.children: dict[str, _Pair] = {}

    def update(self, recast: Recast, training: bool | None = None) -> None:
        """Copies only what has changed in the source, so that changes to the twin stay."""
        source, twin = self.source, self.twin
        kind = recast(source, self.path)
        twin.__class__, self.kind = kind or type(source), type(source)
        self.is_recast = kind is not None
        # A recast module has hooks of its own. Those of its source are refused.
        left = _OWN if kind is None else (*_OWN, *HOOK_TABLES)
        attributes = {name: x for name, x in vars(source).items() if name not in left}
        for name, value in _changes(self.attributes, attributes):
            _put(vars(twin), name, value)
        for name, child in _changes(self.modules, source._modules):
            self.children.pop(name, None)
            if isinstance(child, nn.Module):
                self.children[name] = _Pair(child, (*self.path, name), training)
                child = self.children[name].twin
            _put(twin._modules, name, child)
        if twin._modules.keys() == source._modules.keys():  # A Sequential runs them in order.
            for name in source._modules:
                twin._modules[name] = twin._modules.pop(name)
        self.attributes, self.modules = attributes, dict(source._modules)
        # Kept here, since a compiler sets no guard on an empty one that it reads off a module.
        self.hook_tables = [vars(source)[name] for name in CALL_HOOK_TABLES if self.is_recast]
        held = held_by(source)
        self.options = {n: x for n, x in held.items() if type(x) in _OPTIONS or isroutine(x)}
        self.tensors = {n: x for n, x in held.items() if isinstance(x, Tensor)}
        for pair in self.children.values():
            pair.update(recast, training)

    def is_current(self) -> bool:
        """What `update` would find, in a form that a compiler can guard on."""
        source = self.source
        found = [len(source._modules) == len(self.modules), type(source) is self.kind]
        found += [source._modules.get(name) is x for name, x in self.modules.items()]
        found += [getattr(source, name, None) == x for name, x in self.options.items()]
        found += [getattr(source, name, None) is x for name, x in self.tensors.items()]
        found += [len(table) == 0 for table in self.hook_tables]
        found.append(not (self.is_recast and lost_in_a_twin(source)))
        return all([*found, *[pair.is_current() for pair in self.children.values()]])

    def pairs(self) -> Iterator["_Pair"]:
        yield self
        for pair in self.children.values():
            yield from pair.pairs()


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[tuple[str, Any]]:
    found = [(name, new.get(name, _GONE)) for name in {**new, **old}]
    return [(name, value) for name, value in found if not _is_same(value, old.get(name, _GONE))]


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _VALUES and a == b)  # As after a pickle.


def _put(table: dict[str, Any], name: str, value: Any) -> None:
    if value is _GONE:
        table.pop(name, None)
    else:
        table[name] = value


class Follower:
    """Makes `twin`, and keeps it up to date."""

    def __init__(self, model: nn.Module, recast: Recast) -> None:
        self._root, self._recast = _Pair(model, (), None), recast
        self.twin = self._root.twin
        self._register()
        self._update(None)

    def _register(self) -> None:
        self._name = next(_names)
        _followers[self._name] = self

    def follow(self) -> None:
        if is_dynamo_compiling():
            _follow_now(self._name)
            self._root.is_current()  # Reading the model makes the graph depend on it.
        elif is_exporting():  # It would undo an update afterwards, behind our back.
            self._refuse()
            if not self._root.is_current():
                raise RuntimeError(
                    "The model has changed since its twin's last call. Call the twin once more, "
                    "and then export it."
                )
        elif not (
            self._snapshot
            and self._snapshot.holds()
            and list(map(type, self._sources)) == self._kinds
            and not any(map(live_hooks, filter(has_hooks, self._recast_sources)))
            and all(map(has_shipped_forward, self._recast_kinds))
        ):
            self._update(self.twin.training)

    def _refuse(self) -> None:
        """Raises if a module has no twin."""
        for path, module in self._root.source.named_modules(remove_duplicate=False):
            self._recast(module, tuple(filter(None, path.split("."))))

    def _update(self, training: bool | None) -> None:
        self._refuse()  # First, so that a refusal leaves the twin whole.
        self._root.update(self._recast, training)
        self._sources = [pair.source for pair in self._root.pairs()]
        self._recast_sources = [pair.source for pair in self._root.pairs() if pair.is_recast]
        self._recast_kinds = set(map(type, self._recast_sources))
        self._kinds = list(map(type, self._sources))
        self._snapshot: Snapshot | None = Snapshot(
            x for one in self._sources for x in (vars(one), one._modules)
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def __getstate__(self) -> dict[str, Any]:
        """A copy follows the copy of the model that is made with it."""
        return {"_root": self._root, "_recast": self._recast, "twin": self.twin, "_snapshot": None}


@constant_when_compiling  # So it runs as it is, before the graph is made.
def _follow_now(name: str) -> bool:
    follower = _followers[name]
    follower._update(follower.twin.training)
    return True
