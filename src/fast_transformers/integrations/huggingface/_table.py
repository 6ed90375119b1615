"""From the functions of transformers to ours.

Its layers call globals of their source file, which all models of a family share. A routed layer
runs its own forward with ours in their place. Each of ours first takes the route and theirs.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._routes.rebound import Rebound
from ..._routes.route import Route
from ..._support.names import names_in
from . import _blocks, _scans
from ._blocks import function_in

#: The object from which an attention layer gets its function.
INTERFACE = "ALL_ATTENTION_FUNCTIONS"
SCANS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _scans.convolution,
    "causal_conv1d_update": _scans.convolution_step,
    "mamba_selective_scan": _scans.mamba,
    "mamba_selective_state_update": _scans.mamba_step,
    "mamba2_chunk_scan": _scans.mamba2,
    "mamba2_selective_state_update": _scans.mamba2_step,
    "chunk_kimi_delta_attention": _scans.delta_rule,
    "recurrent_kimi_delta_attention": _scans.delta_rule,
    "torch_chunk_gated_delta_rule": _scans.delta_rule,
    "torch_recurrent_gated_delta_rule": _scans.delta_rule,
}
#: These keep the cache, and call the others.
BETWEEN = {"causal_conv1d_forward", "mamba_scan_forward", "mamba2_scan_forward"}
#: A GPU's kernel may do a whole layer's work in these. Without one they only warn.
_WHOLE_LAYERS = {"mamba_inner_fn", "mamba2_split_conv1d_scan_combined"}


def rebound(route: Route, function: Any, **more: Any) -> Rebound:
    """`function`, with ours for whatever it calls that is in the table."""
    theirs = inspect.unwrap(function).__globals__
    for name in names_in(function) & theirs.keys():
        if name in BETWEEN:
            more[name] = rebound(route, function_in(theirs[name]))
        elif name in SCANS:
            more[name] = partial(SCANS[name], route, function_in(theirs[name]))
        elif name in _WHOLE_LAYERS:
            more[name] = _nothing
        elif name == "apply_rotary_pos_emb" and _blocks.is_plain_rotation(
            function_in(theirs[name])
        ):
            more[name] = partial(_blocks.rotation, route, function_in(theirs[name]))
    return Rebound(function, more)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None
