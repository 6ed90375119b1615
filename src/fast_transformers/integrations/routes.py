"""Changing what one module does, and no other: a `forward` of its own, which can be taken away."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, TypeVar

from torch import nn
from torch.compiler import is_compiling

from .._support.torch_internals.modules import REPLICATE
from .._support.torch_internals.tracing import inside_compiled_call, never_starts_a_graph

ROUTED = ""
_Route = TypeVar("_Route", bound="Route")


class Route:
    """Stands in for a module's forward. Subclasses write `run`, and leave calls to `stock`.

    Unlike a hook, it can replace the work, and clean up after any exception. A copy of the module
    gets a route of its own. Routes stack, on one another and on a forward that somebody patched.
    """

    #: What it speeds up, in a report. None for a route that only assists others.
    label: str | None = None
    #: Whether a compiler should see `run`. Otherwise it sees the module as it was.
    compiles = False

    def __init__(self, module: Any, previous: Any, when: Callable[[], bool] | None) -> None:
        self.module, self.previous, self.when = module, previous, when
        self.replaced = type(module).forward
        self.active, self.holders = True, 0
        #: Calls, by the reason for which they were left as they were, or under ROUTED.
        self.calls: Counter[str] = Counter()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @never_starts_a_graph
    def stock(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    @never_starts_a_graph
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (
            self.active
            and (self.compiles or not inside_compiled_call())
            and type(self.module).forward is self.replaced
            and (self.when is None or self.when())
        ):
            return self.run(*args, **kwargs)
        return self.stock(*args, **kwargs)

    def declines(self, reason: str | None) -> bool:
        """Counts a call. True if there is a reason to leave it."""
        if not is_compiling():
            self.calls[reason or ROUTED] += 1
        return bool(reason)

    @property
    def __wrapped__(self) -> Any:
        """For `inspect.signature`, from which transformers learns what a model takes."""
        return self.previous or MethodType(type(self.module).forward, self.module)

    def __getattr__(self, name: str) -> Any:
        # What torch's exporters read off a method.
        if name in ("__name__", "__qualname__", "__code__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.module, self.previous, self.when, self.active

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        type(self).__init__(self, *state[:3])
        self.active = state[3]


class Routes(ExitStack):
    """Takes its routes away on `remove()`, or at the end of a `with` block."""

    def add(
        self, kind: type[_Route], module: nn.Module, when: Callable[[], bool] | None = None
    ) -> _Route:
        """Routes a module while `when()` holds. A route that is there already is shared."""
        own = vars(module)
        for route in _stacked(module):
            if type(route) is kind and (route.when is None) == (when is None):
                break
        else:
            route = own["forward"] = kind(module, own.get("forward"), when)
            own[REPLICATE] = _Replicator(module)
        route.active = True
        route.holders += 1
        self.callback(_release, route)
        return route

    def remove(self) -> None:
        self.close()


def _stacked(module: nn.Module) -> Iterator[Route]:
    forward = vars(module).get("forward")
    while isinstance(forward, Route):
        yield forward
        forward = forward.previous


def is_patched(module: nn.Module) -> bool:
    """Whether somebody else has given the module a forward of its own."""
    return _beneath_routes(module) is not None


def _beneath_routes(module: nn.Module) -> Any:
    routes = list(_stacked(module))
    return routes[-1].previous if routes else vars(module).get("forward")


def _release(route: Route) -> None:
    route.holders -= 1
    route.active = route.holders > 0
    own = vars(route.module)
    # One that lies under another forward has to stay, and passes its calls on.
    while isinstance(top := own.get("forward"), Route) and not top.active:
        del own["forward"]
        if top.previous is not None:
            own["forward"] = top.previous
    if not isinstance(own.get("forward"), Route):
        own.pop(REPLICATE, None)


class _Replicator:
    """Keeps routes out of DataParallel's shallow copies, where they would run the original."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self) -> nn.Module:
        replica: nn.Module = getattr(type(self.module), REPLICATE)(self.module)
        own, patch = vars(replica), _beneath_routes(self.module)
        del own[REPLICATE], own["forward"]
        if patch is not None:
            own["forward"] = patch
        return replica


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that some code mentions."""
    inner = (names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*inner)


class Rebound:
    """A function, decorators and all, with other values for some of its globals.

    The original and its Python module stay as they are, so no other model or thread is affected.
    """

    def __init__(self, function: Any, **replacements: Any) -> None:
        core = inspect.unwrap(function)
        self._source = core.__globals__
        used = names_in(core.__code__) | {"__builtins__", "__package__"}
        self._shared = tuple((used & self._source.keys()) - replacements.keys())
        self._globals = {name: self._source[name] for name in self._shared} | replacements
        self._function = self._copy(function)

    def _copy(self, function: Any) -> FunctionType:
        scope, cells = self._globals, function.__closure__
        if inner := getattr(function, "__wrapped__", None):
            scope, ours = function.__globals__, CellType(self._copy(inner))
            cells = tuple(ours if _holds(cell, inner) else cell for cell in cells or ())
        copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            for name in self._shared:  # Somebody may have patched one since.
                self._globals[name] = self._source[name]
        return self._function(*args, **kwargs)


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value
