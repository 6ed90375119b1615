"""From the functions of transformers to ours.

Its layers call globals of their source file, which all models of a family share. A routed layer
runs its own forward with ours in their place. Each of ours first takes the route and theirs.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from ..._routes.rebound import Rebound
from ..._routes.route import Route
from ..._support.names import names_in
from . import _scans

#: The object from which an attention layer gets its function.
INTERFACE = "ALL_ATTENTION_FUNCTIONS"
SCANS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _scans.convolution,
    "torch_chunk_gated_delta_rule": _scans.delta_rule,
    "torch_recurrent_gated_delta_rule": _scans.delta_rule,
}
#: These keep the cache, and call the others.
BETWEEN = {"causal_conv1d_forward"}


def function_in(value: Any) -> Any:
    """The `kernels` package wraps some functions in a module, which holds them in a closure."""
    is_wrapped = isinstance(value, nn.Module)
    return inspect.getclosurevars(type(value).forward).nonlocals["func"] if is_wrapped else value


def rebound(route: Route, function: Any, **more: Any) -> Rebound:
    """`function`, with ours for whatever it calls that is in the table."""
    theirs = inspect.unwrap(function).__globals__
    for name in names_in(function) & theirs.keys():
        if name in BETWEEN:
            more[name] = rebound(route, function_in(theirs[name]))
        elif name in SCANS:
            more[name] = partial(SCANS[name], route, function_in(theirs[name]))
    return Rebound(function, more)
