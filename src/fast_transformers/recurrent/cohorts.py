"""States for a batch of unequal texts. An attention layer takes one in place of its own.

Its projections, like the rest of the stack, then see the real tokens of all the texts at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: Takes tensors with a row for each sample, and then a state. Returns an output and a state.
Attend = Callable[..., tuple[Tensor, Any]]


class Cohorts(NamedTuple):
    """For a step: runs of neighbouring samples, each with a state of its own length."""

    sizes: list[int]
    states: list[Any]

    def run(self, attend: Attend, *tokens: Tensor) -> tuple[Tensor, "Cohorts"]:
        parts = zip(*(x.split(self.sizes) for x in tokens), self.states, strict=True)
        outputs, states = zip(*(attend(*part) for part in parts), strict=True)
        return torch.cat(outputs), Cohorts(self.sizes, list(states))


class Packed(NamedTuple):
    """For `prefill`: the input is (1, tokens, ·), the real tokens of a padded batch in order."""

    real: Tensor  # Bool (N, L).
    state: Any

    def run(self, attend: Attend, *sequences: Tensor) -> tuple[Tensor, Any]:
        """`attend` also takes the mask. The next state is that of the padded batch."""
        places = self.real.flatten().nonzero()[:, 0]
        padded = (
            x.new_zeros(self.real.numel(), *x.shape[2:]).index_copy_(0, places, x[0])
            for x in sequences
        )
        y, state = attend(*(x.unflatten(0, self.real.shape) for x in padded), self.state, self.real)
        return y.flatten(0, 1).index_select(0, places)[None], state
