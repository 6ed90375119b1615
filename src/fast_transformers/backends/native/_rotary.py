"""The call of csrc/dense/rotate.cpp."""

from collections.abc import Sequence

from torch import Tensor

from ..._support.torch_internals.tracing import profiled
from . import _library


@profiled
def rotate(positions: Tensor, tensors: Sequence[Tensor], base: float, half: int) -> list[Tensor]:
    """One or two tensors (N, L, H, E) turned by int64 positions (N, L), or those without L."""
    turned = [x.new_empty(x.shape) for x in tensors]
    fields = dict.fromkeys(("positions", "q", "turned_q", "k", "turned_k"))
    given = [positions, *(x for pair in zip(tensors, turned, strict=True) for x in pair)]
    for name, x in zip(fields, given, strict=False):
        fields[name] = x if positions.dim() == 2 else x.unsqueeze(1)
    _library.active().run("rotate", base=base, half=half, **fields)
    return turned
