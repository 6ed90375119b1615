"""The calls of csrc/convolution."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..._support import memory
from ..calls import Convolution, or_zeros
from . import _library


def _fields(call: Convolution) -> dict[str, Any]:
    fields = call._asdict()
    del fields["return_state"]
    return fields


def convolution(call: Convolution) -> tuple[Tensor, ...]:
    results = y, state = call.empty_results()
    _library.active().run(
        "convolution", **_fields(call), y=y, final_state=state if call.return_state else None
    )
    return results


def convolution_backward(
    call: Convolution,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    x, weight, _, state = call[:4]
    found: dict[str, Any] = {
        "d_x": memory.empty(x, x.shape),
        "d_weight": x.new_empty(weight.shape, dtype=torch.float32),
        "d_bias": x.new_empty(weight.shape[:1], dtype=torch.float32),
        "d_state": None if state is None else x.new_empty(state.shape),
    }
    _library.active().run(
        "convolution_backward",
        **_fields(call),
        d_y=or_zeros(gradients[0], results[0]),
        d_final_state=gradients[1] if call.return_state else None,
        **found,
    )
    pairs = compress(zip(found.values(), call, strict=False), needed)
    return [gradient.to(like.dtype) for gradient, like in pairs if isinstance(like, Tensor)]
