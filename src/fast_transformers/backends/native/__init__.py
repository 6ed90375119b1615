"""The C++ kernels, for float32, bfloat16 and float16 on a CPU."""

import warnings
from functools import cache
from typing import Any

import torch

from ..._support.private_names import first_fault
from ..._support.torch_internals.tracing import constant_when_compiling
from ..calls import KMeans
from . import _library, _scan, _softmax
from ._arguments import packed_calls
from ._convolution import convolution, convolution_backward
from ._dense import (
    activate,
    activate_backward,
    add_product,
    gate,
    gate_backward,
    lacks_instructions,
    linear,
    linear_backward,
    norm,
    norm_backward,
    outruns_torch,
    torch_is_tuned,
    torch_wins,
)
from ._int8 import cache_rows, int8_linear, int8_linear_backward, lookup, sample
from ._library import launches
from ._program import ADDRESS, SCRATCH, SIZES, STRIDES, Patch, Program, run_kernel
from ._rotary import rotate
from ._scan import scan, scan_backward
from ._selection import (
    admit_token,
    block_step,
    hash_bits,
    kmeans,
    summarize_blocks,
    top_blocks,
    top_keys,
)
from ._selective import selective_scan, selective_scan_backward
from ._softmax import softmax, softmax_backward, stored_softmax

SERVES = {"softmax": _softmax.SERVES, "scan": _scan.SERVES}
LONGEST = 2**31 - 2**10  # Positions travel in 32-bit lanes, a whole tile at a time.


@constant_when_compiling
def unavailable() -> str | None:
    """Why the kernels cannot run here, or None if they can."""
    return _unavailable()


@cache
def _unavailable() -> str | None:
    try:
        _library.active()
    except _library.Unavailable as error:
        return str(error)
    return first_fault("torch")


def instruction_set() -> str:
    """The build in use: "avx512", "avx2" or "baseline"."""
    return _library.active().name


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"fast_transformers runs on its slower portable back end, because {reason}.",
        RuntimeWarning,
        stacklevel=1,
    )


def refusal(call: Any) -> str | None:
    """Why no kernel can serve this call, or None if one can."""
    first = call[0]
    if not first.is_cpu:
        return f"the tensors are on {first.device}, not on the CPU"
    if first.dtype == torch.float64:
        return "it takes float32, bfloat16 and float16, not float64"
    if reason := unavailable():
        _warn_once(reason)
        return reason
    lengths = first.shape[1:] if type(call) is KMeans else getattr(call, "k", first).shape[1:2]
    if any(length > LONGEST for length in (*first.shape[1:2], *lengths)):
        return f"it takes at most {LONGEST:,} positions"
    return None
