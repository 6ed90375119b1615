"""The device that the user named, and the back end that serves it."""

import torch

from ..backends import native
from ._terminal import BadArgument, Failure


def find_device(name: str) -> torch.device:
    usable = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        numbered = (f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count()))
        usable += [accelerator.type, *numbered]
    if name not in usable:
        raise BadArgument(f"--device is {name!r}, but torch finds only {', '.join(usable)} here")
    return torch.device(name)


def backend_on(device: torch.device, dtype: torch.dtype = torch.float32) -> str:
    """The back end that calls on this device get by default, such as "native (avx512)"."""
    try:
        if device.type == "cpu" and dtype != torch.float64 and not native.unavailable():
            return f"native ({native.instruction_set()})"
    except ValueError as error:  # A misspelt FAST_TRANSFORMERS_ISA.
        raise Failure(str(error)) from error
    return "portable"
