"""The calls of csrc/scan."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..._support import memory
from ..calls import Scan, or_zeros
from . import _library

SERVES = {
    "key_mask",
    "cu_seqlens",
    "decay per head",
    "decay per channel",
    "the delta rule",
    "the delta rule with a decay per channel",
}
_GRADIENTS = "dq", "dk", "dv", "d_log_decay", "d_beta", "d_memory", "d_key_sum"


def _readable_gates(call: Scan) -> Scan:
    """The kernels read any float but float64, and take no decay for a decay of no channels."""
    if call.log_decay is not None and not call.log_decay.shape[3]:
        call = call._replace(log_decay=None)
    if call.log_decay is not None and call.log_decay.dtype == torch.float64:
        call = call._replace(log_decay=call.log_decay.float())
    if call.beta is not None and call.beta.dtype == torch.float64:
        call = call._replace(beta=call.beta.float())
    return call


def _empty_gradient(name: str, x: Tensor) -> Tensor:
    """The gradient of a gate of one number per token is written as float32."""
    narrow = name == "d_beta" or (name == "d_log_decay" and x.shape[3] == 1)
    return memory.empty(x, x.shape, torch.float32 if narrow else x.dtype)


def _fields(call: Scan) -> dict[str, Any]:
    fields = call._asdict()
    del fields["return_state"]
    return fields


def _forward(call: Scan, output: Tensor, denominators: Tensor, *state: Tensor) -> None:
    sums, key_sum = state or (None, None)
    _library.active().run(
        "scan",
        **_fields(call),
        output=output,
        final_memory=sums,
        final_key_sum=key_sum,
        denominators=denominators,
    )


def scan(call: Scan) -> tuple[Tensor, ...]:
    results = output, *state, denominators = call.empty_results()
    _forward(_readable_gates(call), output, denominators, *(state if call.return_state else ()))
    return results


def scan_backward(
    call: Scan,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    readable = _readable_gates(call)
    found = [
        _empty_gradient(name, x) if x is not None and (flag or name in _GRADIENTS[:3]) else None
        for name, x, flag in zip(_GRADIENTS, readable[:7], needed, strict=True)
    ]
    output, denominators = results[0], results[3]
    if call.normalize and output.dtype != torch.float32:
        # The gradients hold differences v − y, of which a rounded y leaves little under an offset.
        output, denominators = (x.new_empty(x.shape, dtype=torch.float32) for x in results[::3])
        _forward(readable, output, denominators)
    _library.active().run(
        "scan_backward",
        **_fields(readable),
        output=output,
        denominators=denominators,
        d_output=or_zeros(gradients[0], results[0]),
        d_final_memory=gradients[1] if call.return_state else None,
        d_final_key_sum=gradients[2] if call.return_state else None,
        **dict(zip(_GRADIENTS, found, strict=True)),
    )
    return [
        x.new_zeros(x.shape) if gradient is None else gradient.to(x.dtype)
        for x, gradient in compress(zip(call, found, strict=False), needed)
        if isinstance(x, Tensor)
    ]
