"""The work around attention. Each function takes whatever torch's does, and gives its errors.

Devices, dtypes and shapes decide between an operator and torch, and a compiler gets the operator at
any size. Results are those of torch within rounding, but for the mask of a large dropout.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from .. import _operators, backends
from .._replay.functions import replayable
from .._support.torch_internals.modes import is_watched, pass_recorder
from .._support.torch_internals.tensors import is_strided, ordinary, recorded
from .._support.torch_internals.tracing import is_exporting, is_tracing, needs_plain_torch
from ..backends import calls, native, portable

_DTYPES = torch.float32, torch.bfloat16, torch.float16
# With gradients and below these sizes, torch is done before Python has reached a kernel.
SMALLEST_TRAINED_PRODUCT = 1 << 24  # Multiplications.
SMALLEST_TRAINED = 1 << 15  # Entries of an activation's, a norm's or a dropout's input.
_WIDEST_THIN = 64
_RMS_EPS = torch.finfo(torch.float32).eps  # What RMSNorm takes for None, in half precision too.


def is_dense(x: Any, *others: Any) -> bool:
    """Whether the kernels take x (..., width) and the other tensors, which may be None."""
    if needs_plain_torch() or is_exporting() or (not is_compiling() and is_tracing()):
        return False
    for tensor in x, *others:
        if tensor is not None and not (is_strided(tensor) and tensor.dtype in _DTYPES):
            return False
    return bool(x.dim() and x.shape[-1]) and not native.unavailable()


def suits_kernel(*floats: Tensor, others: Sequence[Tensor] = ()) -> bool:
    """For the kernels that are no operators, and so serve only where nobody looks on."""
    if not (ordinary(*floats, *others) and is_dense(*floats)) or recorded(*floats):
        return False
    return not is_watched() and backends.requested() in (backends.AUTOMATIC, "native")


def _has_any_size() -> bool:
    """Whether this run of the code has to serve for other sizes too."""
    return is_compiling() or pass_recorder() is not None


def _is_large(x: Tensor) -> bool:
    return _has_any_size() or x.numel() >= SMALLEST_TRAINED


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    addend: Tensor | None = None,
) -> Tensor:
    """activation(input Wᵀ + bias) + addend."""
    if is_dense(input, weight, bias) and weight.dim() == 2:
        x, (outputs, width) = input, weight.shape
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            x, weight, bias = (
                x.to(dtype),
                weight.to(dtype),
                bias if bias is None else bias.to(dtype),
            )
        fits = outputs and x.shape[-1] == width and x.dtype is weight.dtype
        if fits and (bias is None or (bias.shape == (outputs,) and bias.dtype is x.dtype)):
            trains = recorded(x, weight, bias)
            if _has_any_size() or _is_worth_a_kernel(x, weight, trains):
                if trains and x.dim() > 2:  # torch keeps a copy too, so the caller may change x.
                    x = x.contiguous()
                is_odd = activation in calls.JOINED and outputs % 2
                fused = "none" if trains or is_odd else activation
                adds = activation == "none" and _is_like(addend, x, (*x.shape[:-1], outputs))
                added = addend if adds else None
                (y,) = _operators.linear(calls.Linear(x, weight, bias, added, fused))
                rest = "none" if fused == activation else activation
                return activate(y, rest, residual=addend if added is None else None)
    return activate(functional.linear(input, weight, bias), activation, residual=addend)


def _is_worth_a_kernel(x: Tensor, weight: Tensor, trains: bool) -> bool:
    work = x.numel() * weight.shape[0]
    if work >= SMALLEST_TRAINED_PRODUCT:  # Even torch's product gains from memory that is reused.
        return True
    # An adapter's product is thin, so that its time goes into passes over memory.
    is_thin = min(weight.shape) <= _WIDEST_THIN and work >= SMALLEST_TRAINED_PRODUCT // 8
    if trains and not is_thin:
        return work >= SMALLEST_TRAINED and native.lacks_instructions(x.dtype)
    return native.outruns_torch(x, weight)


def activate(
    x: Tensor, activation: str, dropout: float = 0.0, residual: Tensor | None = None
) -> Tensor:
    """residual + dropout(activation(x)). A large mask comes from a seed, and is never stored."""
    if activation == "none" and not dropout:
        return x if residual is None else residual + x
    if dropout < 1 and is_dense(x) and (activation not in calls.JOINED or x.shape[-1] % 2 == 0):
        # Alone, the others are one pass over memory in torch too.
        is_quick = activation in calls.JOINED and not dropout and not recorded(x)
        if is_quick or _is_large(x):
            seed = (
                torch.randint(2**31 - 1, (), dtype=torch.int32, device="cpu") if dropout else None
            )
            added = residual if activation == "none" and _is_like(residual, x) else None
            (y,) = _operators.activate(calls.Activate(x, added, seed, activation, float(dropout)))
            return y if residual is None or residual is added else residual + y
    y = portable.ACTIVATIONS[activation](x)
    y = functional.dropout(y, dropout) if dropout else y
    return y if residual is None else residual + y


def gated(x: Tensor, value: Tensor, activation: str) -> Tensor:
    """activation(x) · value."""
    if is_dense(x) and _is_like(value, x) and _is_large(x):
        return _operators.gate(calls.Gate(x, value, activation))[0]
    return activate(x, activation) * value


def _is_like(other: Any, x: Tensor, shape: Sequence[int] | None = None) -> bool:
    return is_strided(other) and other.dtype is x.dtype and other.shape == (shape or x.shape)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and not inplace and 0 < p < 1:
        return activate(input, "none", p)
    return functional.dropout(input, p, training, inplace)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    update: Tensor | None = None,
) -> Tensor:
    """torch's layer_norm of input + update."""
    x, update = _summed(input, update, weight, bias)
    if _suits_norm(x, normalized_shape, weight, bias) and (
        _is_large(x) or not recorded(x, weight, bias)
    ):
        return _operators.norm(calls.Norm(x, weight, bias, update, float(eps), True))[0]
    x = x if update is None else x + update
    return functional.layer_norm(x, normalized_shape, weight, bias, eps)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    update: Tensor | None = None,
) -> Tensor:
    """torch's rms_norm of input + update. That one is several passes, so ours wins at any size."""
    x, update = _summed(input, update, weight)
    if _suits_norm(x, normalized_shape, weight):
        call = calls.Norm(x, weight, None, update, _RMS_EPS if eps is None else float(eps), False)
        return _operators.norm(call)[0]
    return functional.rms_norm(x if update is None else x + update, normalized_shape, weight, eps)


def _summed(x: Tensor, update: Any, *weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A backward pass reads the sum, so only inference can leave it to the norm."""
    if update is None or (
        is_strided(x) and _is_like(update, x) and not recorded(x, update, *weights)
    ):
        return x, update
    return x + update, None


def _suits_norm(x: Tensor, shape: Sequence[int], *weights: Tensor | None) -> bool:
    return (
        is_dense(x, *weights)
        and tuple(shape) == (x.shape[-1],)
        and all(
            w is None or (w.shape == x.shape[-1:] and w.dtype in (x.dtype, torch.float32))
            for w in weights
        )
    )


@replayable
def gated_network(x: Tensor, activation: str, *layers: Any) -> Tensor:
    """down(activation(gate(x)) · up(x)). `layers` are the weight and the bias of those three."""
    gate, value = linear(x, layers[0], layers[1], activation), linear(x, *layers[2:4])
    in_place = _is_large(gate) and not recorded(gate, value)
    return linear(gate.mul_(value) if in_place else gate * value, *layers[4:])


# For the layers of other people's models, whose steps are not replayed as a whole.
short_linear, short_rms_norm = replayable(linear), replayable(rms_norm)

#: For each function of torch, ours with the same arguments.
REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    functional.linear: linear,
    functional.layer_norm: layer_norm,
    functional.rms_norm: rms_norm,
    functional.dropout: _dropout,
}
