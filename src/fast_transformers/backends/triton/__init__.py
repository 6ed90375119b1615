"""GPU kernels in Triton. Triton itself is imported when the first of them runs."""

import os
from collections.abc import Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from ..calls import Scan, Softmax

__all__ = [
    "SERVES",
    "refusal",
    "scan",
    "scan_backward",
    "softmax",
    "softmax_backward",
    "unavailable",
]

SERVES = {
    "softmax": {
        "key_mask",
        "cu_seqlens",
        "window",
        "dropout",
        "softcap",
        "sinks",
        "alibi",
        "return_lse",
    },
    "scan": {
        "key_mask",
        "cu_seqlens",
        "decay per head",
        "decay per channel",
        "the delta rule",
        "the delta rule with a decay per channel",
    },
}
_WIDEST = 256
_OLDEST_GPU = (8, 0)  # The first with bfloat16 and TF32 tensor cores.


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _unavailable_on(device: torch.device | None) -> str | None:
    if find_spec("triton") is None:
        return "the triton package is not installed (pip install triton)"
    if _interpreting():
        return None
    if not torch.cuda.is_available() or torch.version.hip:
        return "torch finds no NVIDIA GPU (TRITON_INTERPRET=1 runs the kernels on a CPU, slowly)"
    if device is not None and device.type != "cuda":
        return f"the tensors are on {device}, but must be on a CUDA device"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < _OLDEST_GPU:
        return f"the GPU has compute capability {major}.{minor}, but 8.0 or more is needed"
    return None


def unavailable() -> str | None:
    """Why this back end cannot run on this machine, or None if it can."""
    return _unavailable_on(None)


def refusal(call: Softmax | Scan) -> str | None:
    q = call.q
    if reason := _unavailable_on(q.device):
        return reason
    if q.dtype == torch.float64:
        return "q is float64, but must be float32, bfloat16 or float16"
    if q.dtype == torch.bfloat16 and _interpreting():
        return "Triton's interpreter multiplies bfloat16 matrices wrongly; use float32 or float16"
    for name, x in ("q", q), ("v", call.v):
        if not 1 <= x.shape[3] <= _WIDEST:
            return f"{name} has width {x.shape[3]}, but must have 1 to {_WIDEST}"
    return None


def softmax(call: Softmax) -> Sequence[Tensor]:
    from ._softmax import forward

    return forward(call)


def softmax_backward(
    call: Softmax,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    from ._softmax import backward

    return backward(call, results, gradients, needed)


def scan(call: Scan) -> Sequence[Tensor]:
    from ._scan import forward

    return forward(call)


def scan_backward(
    call: Scan,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    from ._scan import backward

    return backward(call, results, gradients, needed)
