"""Whether a tree of modules runs only shipped code, and is still as it was."""

import gc
import inspect
import sys
from functools import cache
from typing import Any

from torch import Tensor, nn, strided

from ..._support.shortcuts import is_stock
from ..._support.snapshot import Snapshot
from ..._support.stock_code import StockCode, stock_code
from ..._support.torch_internals.modules import CALL_HOOK_TABLES, MODULE_CALL
from ..._support.torch_internals.tensors import layout_check, ordinary
from ...events import AttentionEvent, EventDispatcher, IntermediateOutput


class Guard:
    def __init__(self, root: nn.Module) -> None:
        self._modules = modules = list(root.modules())
        self._kinds = list(map(type, modules))
        held = [x for module in modules for x in vars(module).values()]
        dispatchers = {x for x in held if isinstance(x, EventDispatcher)}
        tensors = [*root.parameters(), *root.buffers(), *(x for x in held if isinstance(x, Tensor))]
        self.weights = [x for x in tensors if is_plain(x)]

        # A module lists the classes, other than modules, whose methods its step runs.
        helpers = [kind for module in modules for kind in getattr(module, "_step_helpers", ())]
        codes = {
            *map(_code_of_class, self._kinds + helpers),
            *map(_code_of, filter(callable, held)),
        }
        #: Whether a step can be recorded at all.
        self.is_stock = (
            all([code is not None and code.holds() for code in codes])  # noqa: C419 (all look)
            and all(isinstance(x, nn.ModuleList) or is_stock(x, type(x)) for x in modules)
            and not any(map(_is_heard, modules))
        )

        dicts = [vars(x)[name] for x in modules for name in CALL_HOOK_TABLES]
        # A first child or weight counts only if it replaces an attribute, which `vars` shows.
        dicts += filter(
            None, (t for x in modules for t in (vars(x), x._modules, x._parameters, x._buffers))
        )
        dicts += [table for x in dispatchers for table in (vars(x), x._listeners)]
        homes = {home for code in codes if code is not None for home in code.homes}
        dicts += map(_namespace, homes)
        self._snapshot = Snapshot(dicts)
        # `.data =` and `.to()` put other memory under the same Parameter.
        self._are_alike = layout_check(self.weights)
        self._addresses = list(map(Tensor.data_ptr, self.weights))

    def holds(self) -> bool:
        return (
            self._snapshot.holds()
            and list(map(type, self._modules)) == self._kinds
            and self._are_alike(*self.weights)
            and list(map(Tensor.data_ptr, self.weights)) == self._addresses
        )


def _namespace(home: Any) -> Any:
    """The dict of a Python module or of a class, which shows only a view of its own."""
    return gc.get_referents(vars(home))[0] if isinstance(home, type) else vars(home)


def is_plain(x: Tensor) -> bool:
    return ordinary(x) and x.layout is strided and not x.is_nested


@cache
def _code_of_class(kind: Any) -> StockCode:
    """Any method of the library's classes may be called. Of torch's, only the module itself is."""
    if kind.__module__.startswith("torch."):
        return stock_code(
            kind, *(("__iter__", "__len__") if kind is nn.ModuleList else MODULE_CALL)
        )
    own = [
        name
        for name, _ in inspect.getmembers(kind, inspect.isfunction)
        if not hasattr(nn.Module, name)
    ]
    return stock_code(kind, *own, *(MODULE_CALL if issubclass(kind, nn.Module) else ()))


def _code_of(function: Any) -> StockCode | None:
    """For a callable that a module holds, such as its activation. None if it is not a library's."""
    home = sys.modules.get(getattr(function, "__module__", None) or "")
    name = getattr(function, "__name__", "")
    is_library = home is not None and home.__name__.startswith(("torch", "fast_transformers"))
    return stock_code(home, name) if is_library and getattr(home, name, None) is function else None


def _is_heard(module: nn.Module) -> bool:
    dispatcher = getattr(module, "event_dispatcher", None)
    kind = IntermediateOutput if hasattr(module, "layers") else AttentionEvent
    return dispatcher is not None and dispatcher._wants(kind, module)
