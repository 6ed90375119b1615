"""The lazy tensors of one call of a model."""

import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ._budget import Budget
from ._forms import Partial, Tokens, leaves
from ._gradients import Sources
from ._tape import Slot, Tape

CHECKPOINTED = "a checkpoint or an autograd Function runs a part of it"


class Scope:
    def __init__(self, budget: Budget | None, why_not: str | None) -> None:
        """Without a budget, any padding is skipped."""
        self._budget, self.why_not = budget, why_not
        self.masks: list[Tokens] = []
        self.enclosing: list[tuple[Any, Tensor]] = []  # The running modules' masks, by name.
        self.tape = Tape()
        self.sources = Sources(self.tape)
        self.alive: WeakValueDictionary[Slot, Any] = WeakValueDictionary()
        self.is_open, self.has_skipped, self.has_given_up = True, False, False
        #: Why no padding has been skipped, should that stay so.
        self.lack = "it was given no mask of padding"
        self.refused: Tensor | None = None  # The last mask that was of no use.

    def pays(self, padded: int, batch: int, length: int) -> bool:
        return padded > 0 and (self._budget is None or self._budget.pays(padded, batch, length))

    def record(
        self, function: Any, arguments: Any, weights: Sequence[Tensor] = (), drawn: Any = None
    ) -> int:
        """Puts a call on the tape, and returns its number."""
        self.tape.depends_on(weights)
        if torch.is_grad_enabled():
            self.sources.add([*leaves(Tensor, arguments), *weights])
        return self.tape.add(function, arguments, drawn)

    def give_up(self, reason: str) -> None:
        """Computes the true padding of every lazy tensor."""
        if not self.has_given_up:
            self.why_not, alive = reason, dict(self.alive)
            for slot, whole in self.tape.play(alive).items():
                alive[slot].become(whole)
            self.has_given_up = True

    def close(self) -> None:
        """From here on, padded positions mean nothing. No other entry may depend on them."""
        forms = [x.form for x in self.alive.values() if isinstance(x.form, Partial)]
        if not all(x.is_known() or x.token_axes() for x in forms):
            self.give_up("its padding reaches a result")
        self.is_open = False


class _Current(threading.local):
    scope: Scope | None = None


current = _Current()
