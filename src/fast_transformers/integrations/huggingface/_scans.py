"""transformers' convolutions and scans, with their arguments, on our operators.

`starts`, bool (N, L), marks the first token of each packed sequence.
"""

from typing import Any

from torch import Tensor
from transformers.activations import ACT2FN

from ..._masks.pattern import boundaries
from ..._routes.route import Route
from ...functional import delta_attention
from ...functional.convolution import short_convolution
from ...functional.weights import repeat_heads


def _packed(starts: Tensor | None, *tensors: Tensor) -> tuple[Tensor | None, list[Tensor]]:
    """cu_seqlens, and (N, L, ...) tensors with their rows laid end to end."""
    if starts is None:
        return None, list(tensors)
    return boundaries(starts), [x.flatten(0, 1)[None] for x in tensors]


def convolution(
    route: Route,
    theirs: Any,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    starts: Tensor | None = None,
    **others: Any,
) -> Any:
    """Channels come first, (N, C, L), though in memory they lie last."""
    if route.declines("its convolution is dilated" if dilation != 1 else None):
        packing = {} if starts is None else {"seq_idx": starts.cumsum(1)}  # They refuse it.
        return theirs(hidden_states, weight, bias, activation, dilation, **packing, **others)
    limits, (x,) = _packed(starts, hidden_states.mT)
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
    starts: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, Tensor | None]:
    # Here it is the values that may have more heads, each with a state of its own.
    q, k = repeat_heads(query, value.shape[2]), repeat_heads(key, value.shape[2])
    limits, (q, k, v, beta, g) = _packed(starts, q, k.to(q.dtype), value.to(q.dtype), beta, g)
    options = {"state": initial_state, "return_state": output_final_state, "cu_seqlens": limits}
    found = route.counted(
        delta_attention, q, k, v, beta, log_decay=g, normalize_qk=use_qk_l2norm_in_kernel, **options
    )
    y, state = found if output_final_state else (found, None)
    return y.to(q.dtype).view(value.shape), state
