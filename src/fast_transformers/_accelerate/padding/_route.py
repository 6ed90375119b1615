"""The route that ties a padding mask to its input, and gives ordinary tensors back at the end."""

import inspect
from functools import cached_property
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from ... import backends
from ..._support.names import by_name
from ..._support.torch_internals.backward import in_checkpoint
from ..._support.torch_internals.modes import is_watched, map_instances
from ..._support.torch_internals.tensors import is_strided, ordinary, recorded
from ..routes.route import ROUTED, Route
from ._budget import Budget
from ._forms import Tokens, mapped
from ._inputs import input_of, mask_argument, real_positions
from ._lazy import Followed, Lazy, Marked
from ._scope import CHECKPOINTED, Scope, current

_TOO_LITTLE = "it has too little padding to gain"


class SkipPadding(Route):
    label = "skipping padding"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.mask = mask_argument(self.module)
        self.names = list(inspect.signature(self.replaced).parameters)[1:]
        self.why_not: str | None = None

    @cached_property
    def _budget(self) -> Budget:
        return Budget(self.module)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if (scope := current.scope) is not None:
            return self._marked(scope, args, kwargs)
        if is_watched() or not ordinary():
            self.declines("a mode, a tracer or a transform follows the model")
            return self.stock(*args, **kwargs)
        # Its next step would need the padding, and compute all of this call again.
        caches = "it fills a cache" if kwargs.get("use_cache") else None
        is_forced = backends.requested() == "native"
        scope = current.scope = Scope(None if is_forced else self._budget, self.why_not or caches)
        try:
            output = self._marked(scope, args, kwargs)
            scope.close()
        except Exception:
            self.declines(scope.why_not or "it raised an error")
            raise
        finally:
            current.scope, scope.is_open = None, False
            self.why_not = self.why_not or (scope.why_not if scope.why_not != caches else None)
        if not self.declines(scope.why_not or (None if scope.has_skipped else scope.lack)):
            self.calls[ROUTED] += 1
            self._budget.learn(len(scope.tape), scope.masks)
        return map_instances(Followed, lambda x: x.whole(), output) if scope.masks else output

    def _marked(self, scope: Scope, args: Any, kwargs: dict[str, Any]) -> Any:
        given = by_name(self.names, args) | kwargs
        mask = mapped(Marked, Marked.whole, given.get(self.mask or ""))
        if scope.why_not or not (is_strided(mask) and mask.dim() == 2):
            return self.stock(*args, **kwargs)
        if _strips_its_padding(self.module, given):
            scope.lack = "torch's encoder strips its own"
            if type(given.get("src")) is Lazy:
                scope.give_up(scope.lack)
            args, kwargs = mapped(Followed, lambda x: x.whole(), (args, kwargs))
        elif marked := self._mark(scope, given, mask):
            args = [marked.get(name, x) for name, x in zip_longest(self.names[: len(args)], args)]
            kwargs = {name: marked.get(name, x) for name, x in kwargs.items()}
        scope.enclosing.append((self.mask, mask))
        try:
            return self.stock(*args, **kwargs)
        finally:
            scope.enclosing.pop()

    def _mark(self, scope: Scope, given: dict[str, Any], mask: Tensor) -> dict[str, Marked]:
        """The arguments that hold the mask's input, if its padding is to be skipped."""
        assert self.mask is not None
        if mask is scope.refused:
            return {}
        if not scope.pays(mask.numel() - len(mask), *mask.shape):
            scope.lack = _TOO_LITTLE
        elif in_checkpoint():
            scope.lack = CHECKPOINTED
        elif (found := input_of(self.module, self.mask, given)) is None:
            scope.lack = f"it is not clear which input its {self.mask} describes"
        elif is_strided(x := given[found[0][0]]):  # Or else an outer module has marked it.
            if (tokens := _tokens(scope, real_positions(self.mask, mask))) is not None:
                scope.lack = "no dense layer gets its input's rows"
                return dict.fromkeys(found[0], Marked.of(x, tokens, tokens.usual_axes(found[1])))
            scope.refused = mask
        return {}


def _strips_its_padding(module: nn.Module, given: dict[str, Any]) -> bool:
    """Its outputs at padded positions then differ from those of its layers."""
    return (
        isinstance(module, nn.TransformerEncoder)
        and getattr(module, "use_nested_tensor", False)
        and not module.layers[0].training
        and given.get("src_key_padding_mask") is not None
        and given.get("mask") is None
        and not recorded(given.get("src"), *module.layers[0].parameters())
    )


def _tokens(scope: Scope, real: Tensor | None) -> Tokens | None:
    if real is None:
        scope.lack = "its mask is one that is added to scores"
    elif not scope.pays(real.numel() - int(real.sum()), *real.shape):
        scope.lack = _TOO_LITTLE
    elif not real.any(1).all():
        scope.lack = "a sample is all padding"
    elif any(_calls_more_real(name, mask, real) for name, mask in scope.enclosing):
        scope.lack = "a mask inside it hides tokens that its own calls real"
    else:
        tokens = next((x for x in scope.masks if torch.equal(x.real, real)), None)
        scope.masks += [] if tokens else [Tokens(real)]
        return tokens or scope.masks[-1]
    return None


def _calls_more_real(name: str, mask: Tensor, real: Tensor) -> bool:
    outer = real_positions(name, mask) if mask.shape == real.shape else None
    return outer is not None and bool((outer & ~real).any())
