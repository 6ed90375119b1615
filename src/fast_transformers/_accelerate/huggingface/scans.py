"""transformers' convolutions and scans, with their arguments, on our operators.

They hand on no arguments of ours, so the layer's route leaves its packing in `packing`.
"""

import math
import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from ..._masks.pattern import boundaries
from ..._support.autocast import without_autocast
from ...functional import delta_attention, linear_attention
from ...functional.convolution import short_convolution
from ...functional.selective import selective_scan
from ...functional.weights import repeat_heads
from ..routes.route import Route


class _Packing(threading.local):
    def __init__(self) -> None:
        self.starts: Tensor | None = None  # Bool (N, L): the first token of each sequence.
        self.of_model: Tensor | None = None  # The same, for layers to which nobody hands it on.


packing = _Packing()


def _packed(*tensors: Tensor) -> tuple[Tensor | None, list[Tensor]]:
    """cu_seqlens, and (N, L, ...) tensors with their rows laid end to end."""
    if packing.starts is None:
        return None, list(tensors)
    return boundaries(packing.starts), [x.flatten(0, 1)[None] for x in tensors]


def convolution(
    route: Route,
    theirs: Any,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **others: Any,
) -> Any:
    """Channels come first, (N, C, L), though in memory they lie last."""
    if route.declines("its convolution is dilated" if dilation != 1 else None):
        others |= {} if packing.starts is None else {"seq_idx": packing.starts}  # They refuse it.
        return theirs(hidden_states, weight, bias, activation, dilation, **others)
    limits, (x,) = _packed(hidden_states.mT)
    silu = activation in ("silu", "swish")
    y = route.counted(short_convolution, x, weight, bias, silu=silu, cu_seqlens=limits)
    y = y if silu or activation is None else ACT2FN[activation](y)
    return y.view(hidden_states.mT.shape).mT


def delta_rule(
    route: Route,
    theirs: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, Tensor | None]:
    # Here it is the values that may have more heads, each with a state of its own.
    q, k = repeat_heads(query, value.shape[2]), repeat_heads(key, value.shape[2])
    limits, (q, k, v, beta, g) = _packed(q, k.to(q.dtype), value.to(q.dtype), beta, g)
    options = {"state": initial_state, "return_state": output_final_state, "cu_seqlens": limits}
    found = route.counted(
        delta_attention, q, k, v, beta, log_decay=g, normalize_qk=use_qk_l2norm_in_kernel, **options
    )
    y, state = found if output_final_state else (found, None)
    return y.to(q.dtype).view(value.shape), state


def convolution_step(
    route: Route,
    theirs: Any,
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """`conv_state` (N, C, K or more) holds the last inputs, and is moved on in place."""
    joined = torch.cat([conv_state, hidden_states], 2)
    conv_state.copy_(joined[..., joined.shape[2] - conv_state.shape[2] :])
    y = convolution(route, None, joined.to(hidden_states.dtype), weight, bias, activation)
    return y[..., conv_state.shape[2] :]


def _step_sizes(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return functional.softplus(dt) if softplus else dt


def _finished(y: Tensor, x: Tensor, skip: Tensor | None, gate: Tensor | None) -> Tensor:
    y = y if skip is None else torch.addcmul(y, x, skip)
    return y if gate is None else y * functional.silu(gate)


def mamba(
    route: Route,
    theirs: Any,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: object,
) -> Any:
    """Channels come first, (N, C, L), and so do the entries of B and C."""
    x, steps = hidden_states.mT, _step_sizes(dt.mT.contiguous(), delta_bias, delta_softplus)
    y, state = route.counted(selective_scan, x, steps, A, B.mT, C.mT, None, packing.starts)
    y = _finished(y, x, D, None if z is None else z.mT).mT
    return (y, state.contiguous()) if return_last_state else y


def mamba_step(
    route: Route,
    theirs: Any,
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: object,
) -> Tensor:
    """One token, (N, C). `state` is moved on in place."""
    x, steps, b, c = (
        t[:, None] for t in (hidden_states, _step_sizes(dt, dt_bias, dt_softplus), B, C)
    )
    y, last = route.counted(selective_scan, x, steps, A, b, c, state.clone())
    state.copy_(last)
    return _finished(y[:, 0], hidden_states, D, z).to(hidden_states.dtype)


def mamba2(
    route: Route,
    theirs: Any,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int = 0,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: object,
) -> Any:
    """Linear attention with C for queries, B for keys, and a decay for each head."""
    x, heads = hidden_states.float(), hidden_states.shape[2]
    steps = _step_sizes(dt, dt_bias, dt_softplus).clamp(*dt_limit).float()
    q, k = (
        t.float().expand(-1, -1, heads, -1) if t.shape[2] == 1 else repeat_heads(t.float(), heads)
        for t in (C, B)
    )
    limits, (q, k, v, decay) = _packed(q, k, x * steps[..., None], A.float() * steps)
    state = (
        None if initial_states is None else (initial_states.mT, q.new_zeros(len(q), *q.shape[2:]))
    )
    options = {"causal": True, "feature_map": None, "normalize": False, "cu_seqlens": limits}
    with without_autocast(x):
        found = route.counted(
            linear_attention,
            q,
            k,
            v,
            log_decay=decay,
            state=state,
            return_state=return_final_states,
            **options,
        )
    y, state = found if return_final_states else (found, None)
    y = _finished(y.view(x.shape), x, None if D is None else D[..., None], None)
    return y if state is None else (y, state[0].mT.contiguous())


def mamba2_step(
    route: Route,
    theirs: Any,
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: object,
) -> Tensor:
    """One token, (N, H, D). The numbers of a head come repeated for each of its channels."""
    steps = _step_sizes(dt, dt_bias, dt_softplus)[..., 0]
    x, steps, b, c = (t[:, None] for t in (hidden_states, steps, B, C))
    options: Any = {"initial_states": state.clone(), "return_final_states": True}
    y, last = mamba2(route, None, x, steps, A[:, 0, 0], b, c, **options)
    state.copy_(last)
    return _finished(y[:, 0], hidden_states, D, z).to(hidden_states.dtype)
