"""Which call a recomputation repeats.

Activation checkpointing runs a forward again during the backward pass, and restores nothing but
torch's random state. So each call of `new_feature_map` takes a random number, its ticket. Its
repetition takes the same number, and looks up where omega came from.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._support.torch_internals.backward import in_checkpoint, next_node, recomputing_node

LIMIT = 1024
ADVICE = (
    "Checkpoint with preserve_rng_state=True, do not repeat a seed between forwards that await "
    f"their backward, and run it within {LIMIT} calls of the feature map."
)

#: A tensor that was kept, the occasion of a seeded draw, or None for a draw from torch's generator.
Source: TypeAlias = Tensor | tuple[str, int] | None


@dataclass(slots=True)
class _Call:
    ticket: object
    source: Source
    node: int
    repeated_for: int | None = None


class History:
    """The last LIMIT checkpointed calls of one feature map. A copy or a pickle starts empty."""

    def __init__(self) -> None:
        self._calls: deque[_Call] = deque(maxlen=LIMIT)
        #: The first node that was made after the latest call.
        self.since = 0
        #: The present omega, while a recomputation has put an earlier one in its place.
        self.present: Tensor | None = None
        #: torch's random state before the one draw of deterministic eval.
        self.before_first_draw: Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return History, ()

    def record(self, ticket: object, source: Source) -> None:
        self.since = next_node()
        if in_checkpoint():
            self._calls.append(_Call(ticket, source, self.since))

    def recall(self, ticket: object, node: int) -> Source:
        """The source of the call that is being repeated for `node`, or a RuntimeError."""
        calls = [call for call in self._calls if call.ticket == ticket]
        if not _agree(calls):
            # A seed came twice, or the random state was not restored. It is still certain if all
            # the calls that await their backward agree, and need no random state.
            forgotten = len(self._calls) == LIMIT and node < self._calls[0].node
            known, calls = bool(calls), [c for c in calls or self._calls if _awaits(c, node)]
            if forgotten or not _agree(calls) or (calls[0].source is None and not known):
                raise RuntimeError(
                    f"A forward is being recomputed, but its random features are unknown. {ADVICE}"
                )
        next((call for call in calls if call.repeated_for is None), calls[-1]).repeated_for = node
        return calls[0].source


def _awaits(call: _Call, node: int) -> bool:
    return call.repeated_for is None or call.repeated_for >= node


def _agree(calls: list[_Call]) -> bool:
    sources = {
        id(call.source) if isinstance(call.source, Tensor) else call.source for call in calls
    }
    return len(sources) == 1


@torch.library.custom_op("fast_transformers::not_recomputed", mutates_args=())
def not_recomputed(omega: Tensor) -> Tensor:
    """omega, for compiled code, which counts its calls but cannot look one up."""
    if recomputing_node() is not None:
        raise RuntimeError(
            "A compiled forward is being recomputed, but with redraw above 1 its random features "
            "are unknown. Compile around the checkpoint instead of inside it, or use redraw=1."
        )
    return omega.clone()


not_recomputed.register_fake(torch.empty_like)
