"""The steps of a recurrent module, replayed while it is plain and its weights stay in place."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from .._support.plain import is_plain, is_shipped_function, namespaces, shipped_methods
from .._support.snapshot import CONTAINERS, Snapshot, held_by, within
from .._support.torch_internals.modules import CALL_HOOK_TABLES, has_global_hooks
from .._support.torch_internals.tensors import is_strided, layout_check, stored_in
from ..events import AttentionEvent, EventDispatcher, IntermediateOutput
from ._replayer import Replayer
from ._replayer import may_replay as may_replay

#: Programs unpack a cross attention's state into two tensors, so its key mask rides on the first.
PADDING = "_real_keys"


class Guard:
    """Tells, in microseconds, whether anything has been set or edited in a tree of modules.

    Nobody else can reach the modules of a `sealed` tree, and its owner drops it when a weight is
    replaced. So only its classes and its listeners are watched.
    """

    def __init__(self, root: nn.Module, sealed: bool = False) -> None:
        self.modules = modules = list(root.modules())
        # The root reads no container. Its own, such as a vocabulary, would only cost time.
        options = list(within(x for module in modules[1:] for x in held_by(module).values()))
        held = [*vars(root).values(), *options]
        loose = [x for x in held if isinstance(x, Tensor)]
        whole = [*root.parameters(), *root.buffers(), *loose]
        self.tensors = [part for x in whole for part in stored_in(x)]
        self.weights = list(filter(is_strided, self.tensors))
        # A module lists the classes, other than modules, whose methods its step runs.
        helpers = [kind for module in modules for kind in getattr(module, "_step_helpers", ())]
        self._classes = list({*map(type, modules), *helpers})
        self._code = Snapshot(namespaces(self._classes))
        self._verdicts = list(map(shipped_methods, self._classes))
        self._has_global_hooks = has_global_hooks()
        #: Whether a step runs shipped code alone, and nobody listens to it.
        self.is_plain = (
            all(map(is_plain, modules))
            and all(map(shipped_methods, helpers))
            and all(map(is_shipped_function, filter(callable, held)))
            and not any(map(is_heard, modules))
        )
        if sealed:
            modules, whole, options = [], [], []
        self._watched, self._kinds = modules, list(map(type, modules))
        dicts = [vars(x)[name] for x in modules for name in CALL_HOOK_TABLES]
        # A first child or weight counts only if it replaces an attribute, which `vars` shows.
        tables = (t for x in modules for t in (vars(x), x._modules, x._parameters, x._buffers))
        dispatchers = {x for x in held if isinstance(x, EventDispatcher)}
        dicts += [*filter(None, tables), *(t for x in dispatchers for t in (vars(x), x._listeners))]
        dicts += [vars(x) for x in whole if not is_strided(x)]  # An int8 weight's parts.
        self._snapshot = Snapshot([*dicts, *(x for x in options if isinstance(x, CONTAINERS))])
        # `.data =` and `.to()` put other memory under the same Parameter.
        own = (part for x in whole for part in stored_in(x) if part is x or part.numel())
        self._memories = list(filter(is_strided, own))
        self._are_alike = layout_check(self._memories)
        self._addresses = list(map(Tensor.data_ptr, self._memories))

    def _has_same_code(self) -> bool:
        if not self._code.holds():
            code = Snapshot(namespaces(self._classes))
            if list(map(shipped_methods, self._classes)) != self._verdicts:
                return False
            self._code = code
        return has_global_hooks() == self._has_global_hooks

    def holds(self) -> bool:
        return (
            self._snapshot.holds()
            and list(map(type, self._watched)) == self._kinds
            and self._has_same_code()
            and self._are_alike(*self._memories)
            and list(map(Tensor.data_ptr, self._memories)) == self._addresses
        )


def is_heard(module: nn.Module) -> bool:
    """Whether a listener could receive an event of this module."""
    dispatcher = getattr(module, "event_dispatcher", None)
    kind = IntermediateOutput if hasattr(module, "layers") else AttentionEvent
    return dispatcher is not None and dispatcher._wants(kind, module)


class _Steps(Replayer):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(wait=0)  # So that a result does not depend on the steps before it.
        self.owner = id(module)
        self.guard: Guard | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the module has other weights.


def replayed(
    module: nn.Module,
    step: Callable[[Tensor, Any], Any],
    x: Tensor,
    state: Any,
    options: Hashable = None,
) -> tuple[Tensor, Any] | None:
    """step(x, state), which must run nothing but `module`. None if the caller has to run it."""
    if state is None or not may_replay() or not is_strided(x):
        return None
    inputs, nesting = _flatten(x, state)
    if not inputs:
        return None
    steps = module.__dict__.get("_replayer")
    if steps is None or steps.owner != id(module):
        steps = module.__dict__["_replayer"] = _Steps(module)
    if (guard := steps.guard) is None or not guard.holds():
        steps.forget()
        guard = steps.guard = Guard(module)
    if not guard.is_plain:
        return None
    key = options, x.shape, x.dtype, *nesting
    return steps.run(key, lambda _: step(x, state), inputs, guard.weights)  # type: ignore[no-any-return]


def _flatten(x: Tensor, state: Any) -> tuple[list[Tensor], list[int]]:
    """x and the tensors of a state, and how they nest. Nothing if it holds anything else."""
    tensors, nesting = [x], []
    pending = [state]
    for part in pending:
        kind = type(part)
        if kind is Tensor:
            tensors.append(part)
            real = getattr(part, PADDING, part)
            nesting.append(-1 if real is part else -2 if real is None else -3)
            if nesting[-1] == -3:
                tensors.append(real)
        elif kind is list or kind is tuple:
            nesting.append(len(part))
            pending += part
        else:
            return [], []
    return tensors, nesting
