"""A whole step of a stock encoder layer as one native call.

A step is so little arithmetic that calling its dozen modules takes most of the time. Whatever could
notice the difference (a hook, a subclass, a listener, autograd, a compiler) gets the modules, and
so does any size that does not fit, for the sake of their errors.
"""

from typing import Any

from torch import Tensor, nn

from .._projection import may_bypass
from .._shortcuts import dropout_rate, is_stock
from .._tracing import ordinary
from ..backends import native
from ..events import AttentionEvent
from ..feature_maps.base import is_plain_elu
from .attention._cache import lengthen
from .attention._layers import RecurrentAttentionLayer
from .attention._scans import RecurrentLinearAttention
from .attention._softmax import RecurrentFullAttention

_PROJECTIONS = "query_projection", "key_projection", "value_projection", "out_projection"
_KINDS = 6 * [nn.Linear] + 2 * [nn.LayerNorm]


def fused_step(layer: Any, x: Tensor, state: Any) -> tuple[Tensor, list[Tensor]] | None:
    """What RecurrentTransformerEncoderLayer.forward returns, or None if the modules must run."""
    if not (ordinary(x) and type(state) in (list, tuple) and len(state) == 2):
        return None
    children = layer._modules
    attention = children.get("attention")
    if not (is_stock(attention, RecurrentAttentionLayer) and _has_stock_options(layer, attention)):
        return None
    modules: list[Any] = [*map(attention._modules.get, _PROJECTIONS)]
    modules += map(children.get, ("linear1", "linear2", "norm1", "norm2"))
    if not all(map(is_stock, modules, _KINDS)):
        return None
    parameters = [module._parameters.get(name) for module in modules for name in ("weight", "bias")]
    tensors = [x, *state, *parameters]
    if not (all(isinstance(tensor, Tensor) for tensor in tensors) and may_bypass(*tensors)):
        return None

    inner: Any = attention._modules.get("inner_attention")
    heads, is_softmax = attention.n_heads, _is_stock_softmax(inner)
    if not ((is_softmax or _is_stock_linear(inner)) and _fits(tensors, heads, is_softmax)):
        return None
    if is_softmax:
        next_state = [lengthen(cache, 1) for cache in state]
        constant = inner._scale or state[0].shape[3] ** -0.5
    else:
        next_state, constant = [sums.new_empty(sums.shape) for sums in state], inner.eps
    constants = float(constant), float(modules[-2].eps), float(modules[-1].eps)
    activation = native.ACTIVATIONS[layer.activation]
    call = native.EncoderStep(
        x, parameters, state, next_state, heads, is_softmax, *constants, activation
    )
    return native.encoder_step(call), next_state


def _has_stock_options(layer: Any, attention: RecurrentAttentionLayer) -> bool:
    return (
        not (layer.norm_first or attention.rotary or attention.n_kv_heads)
        and any(layer.activation is function for function in native.ACTIVATIONS)
        and _is_idle(layer._modules.get("dropout"))
    )


def _is_idle(dropout: object) -> bool:
    return is_stock(dropout, nn.Dropout) and not dropout_rate(dropout)


def _is_stock_linear(inner: object) -> bool:
    return is_stock(inner, RecurrentLinearAttention) and is_plain_elu(inner.feature_map)


def _is_stock_softmax(inner: object) -> bool:
    return (
        is_stock(inner, RecurrentFullAttention)
        and _is_idle(inner.dropout)
        and not isinstance(inner.softmax_temp, Tensor)
        and not inner.event_dispatcher._wants(AttentionEvent, inner)
    )


def _fits(tensors: list[Tensor], heads: int, is_softmax: bool) -> bool:
    """Whether x, the state and the parameters have the shapes of one layer."""
    shapes = [tensor.shape for tensor in tensors]
    if len(shapes[0]) != 2 or len(shapes[1]) != 4 or len(shapes[2]) != 3 + is_softmax:
        return False
    (batch, width), (_, _, rows, columns), hidden = shapes[0], shapes[1], shapes[12].numel()
    if is_softmax:
        key, value = columns, shapes[2][3]
        expected = [shapes[0], (batch, heads, rows, key), (batch, heads, rows, value)]
    else:
        key, value = rows, columns
        expected = [shapes[0], (batch, heads, key, value), (batch, heads, key)]
    keys, values = heads * key, heads * value
    weights = (keys, width), (keys, width), (values, width), (width, values)
    for weight in *weights, (hidden, width), (width, hidden), (width,), (width,):
        expected += weight, weight[:1]
    return (
        shapes == expected
        and min(batch, width, keys, values, hidden) > 0
        and batch <= native.FEW_ROWS
        and rows < native.LONGEST
        and all(map(Tensor.is_contiguous, tensors[3:15:2]))
    )
