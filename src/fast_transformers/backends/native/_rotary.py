"""The call of csrc/dense/rotate.cpp."""

from array import array
from collections.abc import Sequence
from functools import cache

from torch import Tensor

from ..._support import memory
from ..._support.torch_internals.tracing import profiled
from . import _library


@cache  # For good: a recorded step points into it.
def _stored(turns: tuple[float, ...]) -> "array[float]":
    return array("d", turns)


@profiled
def rotate(
    tensors: Sequence[Tensor],
    half: int,
    *,
    tables: Sequence[Tensor | None] = (None, None),
    positions: Tensor | None = None,
    turns: tuple[float, ...] = (),
    gain: float = 1.0,
) -> list[Tensor]:
    """One or two tensors (N, L, H, E), whose channels c and c + half turn together.

    Either `tables` holds cos and sin, (N, L, 2 · half). Or the angles are int64 `positions` (N, L)
    times `turns`, one for each pair, and cos and sin are multiplied by `gain`. L may be absent.
    """
    turned = [memory.empty(x, x.shape) for x in tensors]
    fields: dict[str, Tensor | None] = dict.fromkeys(
        ("positions", "q", "turned_q", "k", "turned_k")
    )
    given = [positions, *(x for pair in zip(tensors, turned, strict=True) for x in pair)]
    for name, x in zip(fields, given, strict=False):
        fields[name] = x if x is None or tensors[0].dim() == 4 else x.unsqueeze(1)
    cos, sin = (x if x is None else x.unsqueeze(2) for x in tables)
    _library.active().run(
        "rotate",
        half=half,
        cos=cos,
        sin=sin,
        turns=_stored(turns).buffer_info()[0],
        gain=gain,
        **fields,
    )
    return turned
