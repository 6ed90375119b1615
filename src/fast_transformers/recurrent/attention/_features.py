"""A state carries the random features that its sums were made with: the feature map's buffers.

The map itself may then be redrawn, loaded over or built anew without harm to the sequence.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..._support.copies import as_it_is
from ..._support.torch_internals.tracing import is_transformed
from ..._support.values import require

_Module = TypeVar("_Module", bound=nn.Module)

_MIXED = (
    "state joins samples of sequences that drew different random features. Start them in one "
    "batch, or give the feature map deterministic_eval=True."
)


def carried(
    feature_map: _Module, unread: Sequence[Tensor], batch: int
) -> tuple[_Module, list[Tensor], int]:
    """The map with a state's features, those for the next state, and how many of `unread` it read.

    A state that has none, being new or from an earlier release, takes those that the map has now.
    """
    own = list(feature_map.buffers()) if isinstance(feature_map, nn.Module) else []
    if not own or (getattr(feature_map, "deterministic_eval", False) and not feature_map.training):
        return feature_map, [], 0
    kept = unread[: len(own)]
    if [x.shape[1:] for x in kept] == [x.shape for x in own]:
        used = [_of_all_samples(rows, x) for rows, x in zip(kept, own, strict=True)]
    else:
        used, kept = [x.clone() for x in own], []
    rows = [x.expand(batch, *x.shape).clone() for x in used]
    # A copy, since other threads may be using the map itself.
    return as_it_is(feature_map, dict(zip(own, used, strict=True))), rows, len(kept)


def _of_all_samples(rows: Tensor, own: Tensor) -> Tensor:
    """The one value of (N, ...) rows. A sample that was reset to zeros goes with any."""
    candidates = torch.cat([rows.detach(), own[None].to(rows)]).view(rows.shape[0] + 1, -1)
    filled = (candidates != 0).any(1)
    first = candidates.index_select(0, filled.int().argmax()[None])
    if not is_transformed():
        require(((candidates == first).all(1) | ~filled)[:-1].all(), _MIXED, ValueError)
    return first.view(own.shape)
