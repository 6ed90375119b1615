"""How work is fitted to a device. A CPU wants pieces that stay in cache; a GPU, few launches."""

import torch
from torch import Tensor

#: The most elements in a temporary that would be quadratic in the length if it were made whole.
BULK_ELEMENTS = 1 << 26


def in_bulk(x: Tensor) -> bool:
    """Whether to work on all chunks of x at once."""
    return not x.is_cpu


def budget(x: Tensor, on_cpu: int) -> int:
    """The most elements in one block of work on x."""
    return BULK_ELEMENTS if in_bulk(x) else on_cpu


def is_gpu(x: Tensor) -> bool:
    """True for CUDA and ROCm, and for the meta device, on which a GPU's path can be tried."""
    return x.is_cuda or x.is_meta


def sent(x: Tensor, device: torch.device) -> Tensor:
    """x on `device`. A blocking upload would wait for all that is queued there."""
    return x.to(device, non_blocking=x.is_cpu and device.type == "cuda")
