"""From the functions of transformers to ours.

Its layers call globals of their source file, which all models of a family share. A routed layer
runs its own forward with ours in their place. Each of ours first takes the route and theirs.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._support.names import names_in
from ..routes.rebound import Rebound
from ..routes.route import Route
from . import blocks, scans
from .blocks import function_in

#: The object from which an attention layer gets its function.
INTERFACE = "ALL_ATTENTION_FUNCTIONS"
SCANS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": scans.convolution,
    "causal_conv1d_update": scans.convolution_step,
    "mamba_selective_scan": scans.mamba,
    "mamba_selective_state_update": scans.mamba_step,
    "mamba2_chunk_scan": scans.mamba2,
    "mamba2_selective_state_update": scans.mamba2_step,
    "chunk_kimi_delta_attention": scans.delta_rule,
    "recurrent_kimi_delta_attention": scans.delta_rule,
    "torch_chunk_gated_delta_rule": scans.delta_rule,
    "torch_recurrent_gated_delta_rule": scans.delta_rule,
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
        elif name == "apply_rotary_pos_emb" and blocks.is_plain_rotation(function_in(theirs[name])):
            more[name] = partial(blocks.rotation, route, function_in(theirs[name]))
    return Rebound(function, more)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None
