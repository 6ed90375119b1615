"""The calls of csrc/scan/selective.cpp."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from torch import Tensor

from ..._support import memory
from ..calls import SelectiveScan, or_zeros
from . import _library

_CHANNELS = 128  # In one of the kernel's tasks.


def _fields(call: SelectiveScan) -> dict[str, Any]:
    return {name: x if x is None else x.contiguous() for name, x in call._asdict().items()}


def selective_scan(call: SelectiveScan) -> tuple[Tensor, ...]:
    results = y, state = call.empty_results()
    _library.active().run("selective_scan", **_fields(call), y=y, final_state=state)
    return results


def selective_scan_backward(
    call: SelectiveScan,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    x, state = call.x, results[1]
    parts = -(-x.shape[2] // _CHANNELS), *call.b.shape
    shapes = {"x": x.shape, "step": x.shape, "rates": state.shape, "b": parts, "c": parts}
    found = {
        f"d_{name}": memory.empty(x, shape)
        for name, shape in (shapes | {"state": state.shape}).items()
    }
    _library.active().run(
        "selective_scan_backward",
        **_fields(call),
        d_y=or_zeros(gradients[0], results[0]).contiguous(),
        d_final_state=None if gradients[1] is None else gradients[1].contiguous(),
        **found,
    )
    wanted = compress(found.items(), needed)
    return [x.sum(0) if name in ("d_rates", "d_b", "d_c") else x for name, x in wanted]
