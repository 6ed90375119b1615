"""The values of cu_seqlens on the host. Reading them stalls a device, so each is read once."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .devices import sent
from .torch_internals.modes import without_dispatch_modes
from .torch_internals.tensors import version
from .torch_internals.tracing import is_eager
from .values import require


class _Known(NamedTuple):
    values: list[int]
    version: int | None
    witness: Tensor | None  # The values on the device, unless the tensor is a copy of our own.


_known = WeakTensorKeyDictionary()


def _on_host(x: Tensor) -> bool:
    return x.is_cpu


def host_values(cu_seqlens: Tensor) -> list[int]:
    """`cu_seqlens.tolist()`, which waits for a device only if the tensor is new or was refilled."""
    if _on_host(cu_seqlens):
        return cu_seqlens.tolist()
    known: _Known | None = _known.get(cu_seqlens)
    with without_dispatch_modes():
        if known is None or known.version != version(cu_seqlens):
            known = _Known(cu_seqlens.tolist(), version(cu_seqlens), cu_seqlens.clone())
            if known.version is not None:
                _known[cu_seqlens] = known
        elif known.witness is not None:  # Writes through `.data` or by a collective go uncounted.
            require(
                (cu_seqlens == known.witness).all(),
                "cu_seqlens was refilled without torch noticing. Pass a new tensor, or use copy_.",
                ValueError,
            )
    return known.values


def is_known(cu_seqlens: Tensor) -> bool:
    """Whether `host_values` has them at hand. A compiler's and the meta device's it has not."""
    return is_eager() and (_on_host(cu_seqlens) or cu_seqlens in _known)


def private_copy(cu_seqlens: Tensor, device: torch.device) -> Tensor:
    """An int64 copy on `device`, whose `host_values` need no further wait.

    A backward pass trusts these values, and a loader may refill its buffer before then. Under
    inference mode torch cannot tell a refill, so a stack should hand such a copy to its layers.
    """
    copy = sent(cu_seqlens.to(torch.int64, copy=True), device)
    if is_eager() and type(copy) is Tensor and not _on_host(copy) and not cu_seqlens.is_meta:
        _known[copy] = _Known(host_values(cu_seqlens), version(copy), None)
    return copy
