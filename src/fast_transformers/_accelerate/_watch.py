"""Catching calls to torch's attention and `linear` in code that we do not know."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, autograd
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from .._layers import dense
from .._support.torch_internals.modes import function_modes
from .._support.torch_internals.tracing import inside_compiled_call, never_starts_a_graph
from ..functional.sdpa import is_causal_bias, scaled_dot_product_attention
from ..integrations.routes import Rebound, Route
from ._limits import attention_obstacle, obstacle

# Every kind of checkpoint runs its function from one of these files.
_CHECKPOINTS = checkpoint.__file__, autograd.function.__file__


class Mode(TorchFunctionMode):
    """Hands the functions in `_HANDLERS` to our kernels, and counts them for a route."""

    spares_kernels = True  # See `has_function_mode`.

    def __init__(self, route: Route) -> None:
        super().__init__()
        self.route = route

    @never_starts_a_graph  # Its graph for one `func` would be reused for others.
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if inside_compiled_call() or func not in _HANDLERS:
            return func(*args, **kwargs) if kwargs else func(*args)
        if _would_be_recomputed_unwatched():
            self.route.declines("a checkpoint repeats this function outside any module")
            return func(*args, **kwargs or {})
        return _HANDLERS[func](self.route, func, *args, **kwargs or {})


def under(mode: Mode | None, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a function with `mode`, or none, in the place of the one that its caller has."""
    modes = function_modes()
    outer: Any = modes[-1] if modes and isinstance(modes[-1], Mode) else None
    if outer is not None:
        outer.__exit__(None, None, None)
    try:
        if mode is None:
            return function(*args, **kwargs)
        with mode:
            return function(*args, **kwargs)
    finally:
        if outer is not None:
            outer.__enter__()


def _would_be_recomputed_unwatched() -> bool:
    """Whether a checkpoint began after the mode did. Torch would then get the repeated call."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not under.__code__:
        if frame.f_code.co_filename in _CHECKPOINTS:
            return True
        frame = frame.f_back
    return False


class Watched(Route):
    """Runs a module's own forward under the mode."""

    label = "any attention or linear that it calls"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.mode = Mode(self)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        x = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        # Nothing would be routed, and torch's layers take nested tensors only without a mode.
        if x is not None and (x.is_nested or not x.is_cpu):
            self.declines(obstacle(x))
            return under(None, self.stock, args, kwargs)
        return under(self.mode, self.stock, args, kwargs)


class Unwatched(Route):
    """Spares a module the mode of its caller. Subclasses do its work in `compute`."""

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return under(None, self.compute, args, kwargs)

    def compute(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs)


def _attention(
    route: Route,
    torch_attention: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    call = query, key, value, attn_mask, dropout_p, is_causal
    mask = None if is_causal_bias(attn_mask) else attn_mask
    if not (reason := attention_obstacle(query, key, value, dropout_p, mask)):
        try:
            y = scaled_dot_product_attention(*call, **options)
        except (TypeError, ValueError) as error:  # The model should meet torch's own answer.
            reason = f"of a {type(error).__name__} in its arguments"
        else:
            route.declines(None)
            return y
    route.declines(reason)
    return torch_attention(*call, **options)


def _linear(
    route: Route,
    torch_linear: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    left = route.declines(obstacle(input, weight, bias))
    return (torch_linear if left else dense.linear)(input, weight, bias)


def _multi_head(route: Route, torch_multi_head: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's own code, with all its options. A mode does not see the calls inside it."""
    if route.declines(obstacle(*(x for x in args if isinstance(x, Tensor)))):
        return torch_multi_head(*args, **kwargs)

    def linear(*call: Any) -> Tensor:
        return _linear(route, functional.linear, *call)

    def attention(*call: Any) -> Tensor:
        return _attention(route, functional.scaled_dot_product_attention, *call)

    ours = Rebound(torch_multi_head, linear=linear, scaled_dot_product_attention=attention)
    return ours(*args, **kwargs)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    inspect.unwrap(functional.scaled_dot_product_attention): _attention,
    inspect.unwrap(functional.linear): _linear,
    inspect.unwrap(functional.multi_head_attention_forward): _multi_head,
}
#: The names by which code reaches them.
WATCHED_NAMES = frozenset(
    ("scaled_dot_product_attention", "linear", "multi_head_attention_forward")
)
