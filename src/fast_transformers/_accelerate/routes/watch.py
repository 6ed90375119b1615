"""Catching calls to torch's attention and dense functions in code that we do not know."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._support.torch_internals.checkpoints import Lookout
from ..._support.torch_internals.modes import UnderlyingMode, function_modes
from ..._support.torch_internals.tracing import inside_compiled_call, never_starts_a_graph
from ...functional import dense
from ...functional.sdpa import heads_first, is_causal_bias
from ..padding import Followed, attend_heads_first, start
from .limits import attention_obstacle, int8_option, obstacle
from .rebound import Rebound
from .route import Route


class Mode(UnderlyingMode):
    """Hands the functions in `_HANDLERS` to our kernels, and counts them for a route."""

    def __init__(self, route: Route | None) -> None:
        super().__init__()
        self.route, self.rests = route, route is None
        self._lookout = Lookout()

    def __enter__(self) -> Any:
        if self.route is not None:
            self._had_gradients = self.route.had_gradients.same(torch.is_grad_enabled())
            self._lookout.__enter__()
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if self.route is not None:
            self._lookout.__exit__(*error)

    @never_starts_a_graph  # Its graph for one `func` would be reused for others.
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _HANDLERS or inside_compiled_call() or (kwargs and "out" in kwargs):
            return func(*args, **kwargs) if kwargs else func(*args)
        assert self.route is not None
        if self._would_be_repeated_by_torch(func):
            self.route.declines("a checkpoint repeats this function outside any module")
            return func(*args, **kwargs or {})
        return _HANDLERS[func](self.route, func, *args, **kwargs or {})

    def _would_be_repeated_by_torch(self, func: Any) -> bool:
        """A checkpoint that began under this mode is recomputed without it."""
        if self._lookout.sees_function():
            return True
        if not self._lookout.sees_hooks():
            return False
        if self._had_gradients or _HANDLERS[func] is _linear:
            return True
        # In the first pass of a reentrant checkpoint this one left no trace, so the dropout was
        # ours. It must be so again, and then torch must not repeat it.
        self._lookout.disarm_hooks()
        return False


def under(route: Route | None, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a function under a route's mode, or none, in the place of its caller's."""
    if route is None and not function_modes():
        return function(*args, **kwargs)
    with Mode(route):
        return function(*args, **kwargs)


class Watched(Route):
    """Runs a module's own forward under the mode."""

    label = "any attention or linear that it calls"

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        x = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        # Nothing would be routed, and torch's layers take nested tensors only without a mode.
        is_left = x is not None and (x.is_nested or not x.is_cpu) and self.declines(obstacle(x))
        return under(None if is_left else self, self.stock, args, kwargs)


class Unwatched(Route):
    """Spares a module the mode of its caller. Subclasses do its work in `compute`."""

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return under(None, self.compute, args, kwargs)

    def run_watched(self, /, *args: Any, **kwargs: Any) -> Any:
        return Watched.run(self, *args, **kwargs) if self.label else self.run(*args, **kwargs)  # type: ignore[arg-type]

    def compute(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs)


def attention(
    route: Route,
    theirs: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    call = query, key, value, attn_mask, dropout_p, is_causal
    mask = None if is_causal_bias(attn_mask) else attn_mask
    if not (reason := attention_obstacle(query, key, value, dropout_p, mask)):
        sizes = (x.shape[-2] if len(x.shape) > 1 else 0 for x in (query, key))
        int8 = int8_option(route.module, next(sizes), next(sizes), query, key, value, mask)
        if any(isinstance(x, Followed) for x in (query, key, value, attn_mask)):
            return route.counted(attend_heads_first if int8 else theirs, *call, **options, **int8)
        try:
            return route.counted(heads_first, *call, **options, **int8)
        except (TypeError, ValueError) as error:  # The model should meet torch's own answer.
            reason = f"of a {type(error).__name__} in its arguments"
    route.declines(reason)
    return theirs(*call, **options)


def _linear(
    route: Route, theirs: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Any:
    if route.declines(obstacle(input, weight, bias)):
        return theirs(input, weight, bias)
    return route.counted(dense.linear, start(input), weight, bias)


def _dropout(route: Route, theirs: Any, /, *args: Any, **kwargs: Any) -> Any:
    return dense.REPLACEMENTS[theirs](*args, **kwargs)


def _multi_head(route: Route, theirs: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's own code, with all its options. A mode does not see the calls inside it."""
    if route.declines(obstacle(*(x for x in args if isinstance(x, Tensor)))):
        return theirs(*args, **kwargs)
    called = functional.linear, functional.scaled_dot_product_attention
    ours = {x.__name__: partial(_HANDLERS[x], route, x) for x in called if x in _HANDLERS}
    return Rebound(theirs, ours)(*args, **kwargs)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    inspect.unwrap(functional.scaled_dot_product_attention): attention,
    inspect.unwrap(functional.linear): _linear,
    inspect.unwrap(functional.multi_head_attention_forward): _multi_head,
    functional.dropout: _dropout,
}
#: The names by which code reaches the kernels that pay.
WATCHED_NAMES = frozenset(
    ("scaled_dot_product_attention", "linear", "multi_head_attention_forward")
)
