"""Which calls our kernels take."""

from typing import Any

import torch
from torch import Tensor, nn

from ... import backends
from ..._support.int8_mark import attends_in_int8
from ..._support.torch_internals.tensors import is_strided
from ..._support.torch_internals.tracing import is_tracing, needs_plain_torch
from ...backends import native
from ..padding import Followed
from .first_pass import FirstPass
from .route import AS_FAST

# Multiplications, below which torch is done before Python has reached our kernel.
SMALLEST_ATTENTION = 1 << 20  # Of queries with keys.
SMALLEST_LAYER = 1 << 21  # In one projection of one of torch's layers.

_MOST_QUERIES_OF_A_STEP = 8
_DTYPES = torch.float32, torch.bfloat16, torch.float16
_request: FirstPass[str] = FirstPass()


def obstacle(x: object, *others: object) -> str | None:
    """Why torch should keep a call on x and the other tensors, if it should."""
    for tensor in x, *others:
        if (
            (tensor is not None or tensor is x)
            and not is_strided(tensor)
            and not isinstance(tensor, Followed)
        ):
            if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, nn.Parameter):
                return f"an argument is a {type(tensor).__name__}"
            return (
                "a tensor is nested or sparse"
                if tensor.is_cpu
                else f"the device is {tensor.device.type}"
            )
    if (dtype := getattr(x, "dtype", None)) not in _DTYPES:
        return f"the dtype is {dtype}"
    if needs_plain_torch() or is_tracing():
        return "torch is tracing or transforming the model"
    return native.unavailable()


def too_small(work: int, smallest: int, dropout: float) -> str | None:
    """With dropout torch leaves its fused kernels, and `use_backend` asks for ours at any size."""
    request = _request.same(backends.requested())
    if request == "triton":
        return "the triton back end is requested"
    return None if work >= smallest or dropout or request else AS_FAST


def int8_option(module: Any, queries: int, keys: int, *tensors: Any) -> dict[str, Any]:
    """`int8=True` if the module's attention is to have it.

    A step on the model's own cache does not: rounding all of that takes longer than using it.
    """
    is_step = queries < keys and queries <= _MOST_QUERIES_OF_A_STEP
    return {"int8": True} if not is_step and attends_in_int8(module, *tensors) else {}


def attention_obstacle(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, *others: object
) -> str | None:
    """`obstacle` and `too_small` for tensors in the layout (...,L,E)."""
    if (reason := obstacle(query, key, value, *others)) or isinstance(query, Followed):
        return reason
    keys = key.shape[-2] if key.dim() > 1 else 0
    return too_small(query.numel() * keys, SMALLEST_ATTENTION, dropout)
