"""A `forward` of one module's own, which can be taken away."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any, TypeVar

from torch import nn
from torch.compiler import is_compiling

from ... import backends
from ..._support.torch_internals.backward import in_checkpoint
from ..._support.torch_internals.checkpoints import numbering_fault
from ..._support.torch_internals.modes import is_watched
from ..._support.torch_internals.modules import REPLICATE
from ..._support.torch_internals.tracing import inside_compiled_call, never_starts_a_graph
from ...backends import native
from .first_pass import FirstPass

ROUTED = ""
AS_FAST = "torch is as fast at this size, on this processor"
_COPYING = REPLICATE, "__reduce_ex__"
_Route = TypeVar("_Route", bound="Route")


class Route:
    """Stands in for a module's forward. Subclasses write `run`, and leave calls to `stock`.

    Unlike a hook, it can replace the work, and clean up after any exception. A deep copy of the
    module gets a route of its own. Routes stack, on one another and on a patched forward.
    """

    #: What it speeds up, in a report. None for a route that only assists others.
    label: str | None = None
    #: Whether `run` does more than save time, so that it stays under a compiler, and with a torch
    #: whose private API has changed. Otherwise the module runs as it was.
    compiles = False
    #: Whether `run` leaves out padding by itself, with no lazy tensor between the module's layers.
    skips_padding = False

    def __init__(self, module: Any, previous: Any, when: Callable[[], bool] | None) -> None:
        self.module, self.previous, self.when = module, previous, when
        self.replaced = type(module).forward
        self.active, self.holders, self.was_called = True, 0, False
        #: Calls, by the reason for which they were left as they were, or under ROUTED.
        self.calls: Counter[str] = Counter()
        self.first_pass: FirstPass[Any] = FirstPass(partial(_tidy, module))
        self.had_gradients: FirstPass[bool] = FirstPass()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def run_watched(self, /, *args: Any, **kwargs: Any) -> Any:
        """`run` while somebody's TorchFunctionMode expects the module's own calls."""
        return self.run(*args, **kwargs)

    def absorbed(self) -> list[nn.Module]:
        """The children whose work `run` does without calling them."""
        return []

    def forget(self) -> None:
        """Lets go of whatever it holds of the module's weights."""

    @never_starts_a_graph
    def stock(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    @never_starts_a_graph
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_on = (
            self.active
            and type(self.module).forward is self.replaced
            and (self.when is None or self.when())
        )
        if inside_compiled_call():
            return (self.run if is_on and self.compiles else self.stock)(*args, **kwargs)
        self.was_called = True
        way = is_on and ("run_watched" if is_watched() else "run")
        if not in_checkpoint():
            return getattr(self, way or "stock")(*args, **kwargs)
        if fault := numbering_fault():
            if is_on and self.compiles:
                return self.run(*args, **kwargs)
            self.declines(fault)
            return self.stock(*args, **kwargs)
        with self.first_pass.same_during(way) as first_way:
            return getattr(self, first_way or "stock")(*args, **kwargs)

    def declines(self, reason: str | None) -> bool:
        """True if there is a reason to leave a call, which is then counted."""
        if reason and not is_compiling():
            self.calls[reason] += 1
        return bool(reason)

    def counted(self, ours: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function of ours. That counts as routed only if a kernel ran in it."""
        if is_compiling():
            return ours(*args, **kwargs)
        launches = native.launches
        before = launches.count
        result = ours(*args, **kwargs)
        if launches.count != before:
            self.calls[ROUTED] += 1
        else:
            request = backends.requested() not in (backends.AUTOMATIC, "native")
            self.calls["another back end is requested" if request else AS_FAST] += 1
        launches.count = before  # A caller's route must not count them as its own.
        return result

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
        for route in stacked(module):
            if type(route) is kind and (route.when is None) == (when is None):
                break
        else:
            route = own["forward"] = kind(module, own.get("forward"), when)
            route.first_pass.start(before=False)
            own[REPLICATE] = copier = _Replicator(module, route)
            own["__reduce_ex__"] = copier.reduce
        route.active = True
        route.holders += 1
        self.callback(_release, route)
        return route

    def remove(self) -> None:
        self.close()


def stacked(module: nn.Module) -> Iterator[Route]:
    forward = vars(module).get("forward")
    while isinstance(forward, Route):
        yield forward
        forward = forward.previous


def is_patched(module: nn.Module) -> bool:
    """Whether somebody else has given the module a forward of its own."""
    forward = vars(module).get("forward")
    while isinstance(forward, Route):
        forward = forward.previous
    return forward is not None


def put_back(module: nn.Module) -> None:
    """Gives a module its route again, if somebody has deleted its own `forward`."""
    route = getattr(vars(module).get(REPLICATE), "route", None)
    if route is not None and route.active and route.previous is None:
        vars(module).setdefault("forward", route)


def _release(route: Route) -> None:
    route.holders -= 1
    route.active = route.holders > 0
    _tidy(route.module)


def _tidy(module: nn.Module) -> None:
    """Drops routes from the top. One that a checkpoint still needs stays, and so do those below."""
    own = vars(module)
    while isinstance(top := own.get("forward"), Route):
        if top.module is module and (top.active or any(top.first_pass.awaited())):
            return
        del own["forward"]
        if top.previous is not None:
            own["forward"] = top.previous
    for name in _COPYING:
        own.pop(name, None)


class _Replicator:
    """Keeps routes out of shallow copies, where they would run the original."""

    route: Route | None = None  # The latest. Old pickles lack it.

    def __init__(self, module: nn.Module, route: Route) -> None:
        self.module, self.route = module, route

    def __call__(self) -> nn.Module:
        replica: nn.Module = getattr(type(self.module), REPLICATE)(self.module)
        _tidy(replica)
        return replica

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        reduced: Any = type(self.module).__reduce_ex__(self.module, protocol)
        return _blank, reduced[:2], *reduced[2:]


def _blank(make: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    module = make(*arguments)

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        if hasattr(vars(module).get("forward"), "module"):  # In a cycle it may come later.
            _tidy(module)

    vars(module)["__setstate__"] = set_state
    return module
