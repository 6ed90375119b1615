"""The native kernels for the layers around attention, with their rules for autograd.

These are no torch operators: a compiler or a tracer is better served by the modules' own calls,
and gets those. A backward pass may still be watched, mapped or differentiated when its forward
pass was not. It then runs in plain PyTorch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import backends
from .._support.autocast import without_autocast
from .._support.torch_internals.backward import batched
from .._support.torch_internals.modes import has_function_mode, step_recorder
from .._support.torch_internals.tensors import ordinary, recorded
from ..backends import native, portable

DTYPES = torch.float32, torch.bfloat16, torch.float16


class Dropout(NamedTuple):
    """A mask that is drawn again whenever it is needed, and never stored."""

    rate: float
    seed: Tensor  # int32 scalar


def kernels_take(x: Tensor, *others: Tensor | None) -> bool:
    """Whether a kernel can work on these tensors, and nobody would miss torch's calls."""
    if not ordinary(x, *others) or (dtype := x.dtype) not in DTYPES:
        return False
    for tensor in x, *others:
        if tensor is not None and (
            tensor.dtype is not dtype or tensor.layout is not torch.strided or tensor.is_nested
        ):
            return False
    return (
        (not has_function_mode() or step_recorder() is not None)
        and backends.requested() in (backends.AUTOMATIC, "native")
        and not native.unavailable()
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none") -> Tensor:
    """activation(x Wᵀ + bias). The activation must be "none" if autograd follows."""
    if recorded(x, weight, bias):
        return _apply(_Linear, x, weight, bias)  # type: ignore[no-any-return]
    return native.linear(x, weight, bias, activation)


def activate(
    x: Tensor, residual: Tensor | None, activation: str, dropout: Dropout | None
) -> Tensor:
    """residual + dropout(activation(x)). This one also serves where no kernel may run."""
    run = native.activate if kernels_take(x, residual) else portable.activate
    if recorded(x, residual):
        run = partial(_apply, _Activate, run)
    return run(x, residual, activation, dropout)


def norm(
    x: Tensor,
    update: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    dropout: Dropout | None,
) -> Tensor:
    """LayerNorm if `centred`, else RMSNorm, of x + dropout(update)."""
    arguments = x, update, weight, bias, eps, centred, dropout
    if recorded(x, update, weight, bias):
        return _apply(_Norm, *arguments)[0]  # type: ignore[no-any-return]
    return native.norm(*arguments)


def _apply(function: Any, *arguments: Any) -> Any:
    return function.apply(*arguments)


def _kernels_go_back(gradient: Tensor, *saved: Tensor | None) -> bool:
    return not torch.is_grad_enabled() and kernels_take(gradient, *saved) and not batched(gradient)


def _by_autograd(function: Callable[..., Tensor], gradient: Tensor, *inputs: Any) -> list[Any]:
    """The gradient of each input, or None where it needs none; differentiable in grad mode."""
    create_graph = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad(), without_autocast(gradient):
        # Aliases, or autograd would also follow the paths from one input to another.
        aliases = [None if x is None else x.view_as(x) for x in inputs]
        wanted = [x for x in aliases if x is not None and x.requires_grad]
        y = function(*aliases)
        found = iter(torch.autograd.grad(y, wanted, gradient, create_graph=create_graph))
        return [next(found) if recorded(x) else None for x in aliases]


def _save(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.shapes = [None if x is None else x.shape for x in tensors]


def _saved(ctx: Any) -> Any:
    """Autograd does not notice an assignment to `.data`, which could send a kernel astray."""
    tensors = ctx.saved_tensors
    for x, shape in zip(tensors, ctx.shapes, strict=True):
        if x is not None and x.shape != shape:
            raise RuntimeError(
                f"A tensor was {tuple(shape)} in the forward pass, but is {tuple(x.shape)} now."
            )
    return tensors


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        _save(ctx, x if needs_weight else None, weight if needs_x else None)
        return native.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight = _saved(ctx)
        product: Any = native.linear if _kernels_go_back(gradient, x, weight) else functional.linear
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        rows = gradient.reshape(-1, gradient.shape[-1])
        return (
            None if weight is None else product(gradient, weight.t()),
            None if x is None else product(rows.t(), x.reshape(-1, x.shape[-1]).t()),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Callable[..., Tensor], x: Tensor, residual: Tensor | None, *options: Any
    ) -> Tensor:
        ctx.activation, ctx.dropout = options
        _save(ctx, None if ctx.activation == "none" else x)
        return run(x, residual, *options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x,), options = _saved(ctx), (ctx.activation, ctx.dropout)
        _, needs_x, needs_residual, *_ = ctx.needs_input_grad
        if not needs_x:
            found = None
        elif x is None:
            found = _dropped(gradient, ctx.dropout)
        elif _kernels_go_back(gradient, x):
            found = native.activate_backward(x, gradient, *options)
        else:
            (found,) = _by_autograd(lambda x: portable.activate(x, None, *options), gradient, x)
        return None, found, gradient if needs_residual else None, None, None


def _dropped(gradient: Tensor, dropout: Dropout | None) -> Tensor:
    backend = native if _kernels_go_back(gradient) else portable
    return backend.activate(gradient, None, "none", dropout)  # type: ignore[no-any-return]


class _Norm(torch.autograd.Function):
    """The sum is kept in place of its terms. It is a result, so that second derivatives see it."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        update: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        centred: bool,
        dropout: Dropout | None,
    ) -> tuple[Tensor, Tensor | None]:
        total = None if update is None else x.new_empty(x.shape)
        y = native.norm(x, update, weight, bias, eps, centred, dropout, total)
        _save(ctx, x if total is None else total, weight, bias)
        ctx.options, ctx.dropout = (eps, centred), dropout
        ctx.set_materialize_grads(False)
        return y, total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, total_gradient: Tensor | None) -> Any:
        total, weight, bias = _saved(ctx)
        if gradient is None:
            gradient = torch.zeros_like(total)
        if total_gradient is None and _kernels_go_back(gradient, total, weight):
            eps, centred = ctx.options
            found = native.norm_backward(total, weight, gradient, eps, centred, ctx.dropout)
        else:
            plain = partial(portable.norm, eps=ctx.options[0], centred=ctx.options[1])
            of_x, of_weight, of_bias = _by_autograd(plain, gradient, total, weight, bias)
            of_x = of_x if total_gradient is None else of_x + total_gradient
            of_update = _dropped(of_x, ctx.dropout) if ctx.dropout else of_x
            found = of_x, of_update, of_weight, of_bias
        needed = ctx.needs_input_grad[:4]
        return *(x if flag else None for x, flag in zip(found, needed, strict=True)), *3 * [None]
