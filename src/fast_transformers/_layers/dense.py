"""How layers call their Linears, activations, norms and dropouts.

On a CPU, operators do that work wherever the sizes suit them. A plain module is not even called.
Any other is, and the operators take over where it calls torch's function. So who watches a call
changes neither its arithmetic nor its dropout mask, and a checkpoint can repeat it.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from .._support.plain import is_plain, is_torch_function, runs_shipped_code
from .._support.torch_internals.modes import UnderlyingMode, is_watched
from .._support.torch_internals.modules import has_hooks
from .._support.torch_internals.tracing import never_starts_a_graph
from ..backends import native
from ..backends.portable import geglu, swiglu, tanh_gelu
from ..functional import dense
from .layouts import OffsetRMSNorm, TransposedLinear
from .quantized import QuantizedEmbedding, QuantizedLinear

Activation = Callable[[Tensor], Tensor]
_REPLACED = "linear", "layer_norm", "rms_norm", "dropout"
#: Our own activations, with their names in the kernels and the function of torch that they call.
_OWN = (swiglu, "swiglu", "silu"), (geglu, "geglu", "gelu"), (tanh_gelu, "tanhgelu", "gelu")


class DenseMode(UnderlyingMode):
    """Hands torch's dense functions to those of `functional.dense`, which have their arguments."""

    handlers: ClassVar[dict[Any, Callable[..., Any]]] = dense.REPLACEMENTS

    @never_starts_a_graph  # Its graph for one `func` would be reused for others.
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and "out" in kwargs:
            return func(*args, **kwargs)
        return self.handlers.get(func, func)(*args, **kwargs or {})


def _is_skipped(module: Any, kind: type[nn.Module]) -> bool:
    return is_plain(module, kind) and not is_watched()


def _call(module: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    # Under a mode, torch would call a patched function twice.
    if is_compiling() or not dense.is_dense(x) or not all(map(is_torch_function, _REPLACED)):
        return module(x)
    with DenseMode():
        return module(x)


def kernel_name(activation: Activation | None) -> str | None:
    """What the kernels call this activation, if they may do its work."""
    if activation is None:
        return "none"
    for own, name, called in _OWN:
        if activation is own:
            return name if is_torch_function(called) else None
    for name in "relu", "gelu", "silu", "sigmoid":
        if activation is getattr(torch if name == "sigmoid" else functional, name):
            return name if is_torch_function(name) else None
    return None


def project(linear: Any, x: Tensor, activation: Activation | None = None) -> Tensor:
    """activation(linear(x)). `linear` may be any module that a user put in a Linear's place."""
    name = kernel_name(activation)
    if _is_skipped(linear, nn.Linear):
        y = dense.linear(x, linear.weight, linear.bias, name or "none")
    elif _is_skipped(linear, QuantizedLinear) or _is_skipped(linear, TransposedLinear):
        y = linear.project(x, name or "none")
    else:
        y = dense.activate(_call(linear, x), name or "none")
    return y if name or activation is None else activation(y)


def embed(embedding: Any, tokens: Tensor) -> Tensor:
    """embedding(tokens), for int64 tokens that a model chose itself."""
    if _is_skipped(embedding, QuantizedEmbedding):
        return embedding.rows(tokens)  # type: ignore[no-any-return]
    if _is_skipped(embedding, nn.Embedding) and embedding.max_norm is None:
        weight = embedding.weight
        if dense.suits_kernel(weight, others=[tokens]):
            return native.lookup(weight, tokens, weight, weight.shape[1])
    return embedding(tokens)  # type: ignore[no-any-return]


def normalize(norm: Any, x: Tensor, update: Tensor | None = None) -> Tensor:
    """norm(x + update). `norm` may be any module."""
    if _is_skipped(norm, nn.LayerNorm):
        return dense.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps, update)
    if _is_skipped(norm, nn.RMSNorm):
        return dense.rms_norm(x, norm.normalized_shape, norm.weight, norm.eps, update)
    if _is_skipped(norm, OffsetRMSNorm):
        return norm.forward(x, update)  # type: ignore[no-any-return]
    return _call(norm, x if update is None else x + update)


def is_plain_dropout(module: nn.Module) -> bool:
    """Whether an attention kernel may do this module's work.

    Global hooks do not count: a profiler must not make attention form its L×S weights.
    """
    is_dropout = type(module) in (nn.Dropout, nn.Identity)
    return is_dropout and runs_shipped_code(module) and not has_hooks(module)


def dropout_rate(module: nn.Module) -> float:
    """The probability with which `module` drops an entry right now."""
    return getattr(module, "p", 0.0) if module.training else 0.0


def _is_idle(dropout: nn.Module) -> bool:
    return not dropout_rate(dropout) and is_plain(dropout, nn.Dropout)


def dropped(dropout: nn.Module, x: Tensor) -> Tensor:
    return x if _is_idle(dropout) else _call(dropout, x)


def project_dropped(linear: Any, x: Tensor, activation: Activation, dropout: nn.Module) -> Tensor:
    """dropout(activation(linear(x)))."""
    if _is_idle(dropout):
        return project(linear, x, activation)
    name, y = kernel_name(activation), project(linear, x)
    y = y if name else activation(y)
    if _is_skipped(dropout, nn.Dropout):
        return dense.activate(y, name or "none", dropout_rate(dropout))
    return _call(dropout, dense.activate(y, name or "none"))


def project_gated(
    gate: Any, linear: Any, x: Tensor, activation: Activation, dropout: nn.Module
) -> Tensor:
    """dropout(activation(gate(x)) · linear(x))."""
    # With gradients, no product applies an activation, and this way its result is never stored.
    if torch.is_grad_enabled() and (name := kernel_name(activation)) and _is_idle(dropout):
        return dense.gated(project(gate, x), project(linear, x), name)
    return dense.gated(project_dropped(gate, x, activation, dropout), project(linear, x), "none")


def add_dropped(norm: nn.Module | None, x: Tensor, update: Tensor, dropout: nn.Module) -> Tensor:
    """norm(x + dropout(update)), or that sum alone."""
    rate = dropout_rate(dropout)
    if not is_plain(dropout, nn.Dropout) or (rate and is_watched()):
        update = _call(dropout, update)
    elif rate:
        total = dense.activate(update, "none", rate, residual=x)
        return total if norm is None else normalize(norm, total)
    return x + update if norm is None else normalize(norm, x, update)
