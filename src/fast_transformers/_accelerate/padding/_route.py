"""The route that ties a padding mask to its input, and gives ordinary tensors back at the end."""

import inspect
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ... import backends
from ..._support.torch_internals.backward import in_checkpoint
from ..._support.torch_internals.modes import is_watched, map_instances
from ..._support.torch_internals.tensors import is_strided, ordinary, recorded
from ..routes.route import ROUTED, Route
from ._budget import Budget
from ._forms import Tokens, mapped
from ._lazy import Followed, Lazy, Marked
from ._scope import Scope, current

#: The names of masks, and those of the inputs that they describe.
_INPUTS = {
    "attention_mask": ("input_ids", "inputs_embeds"),
    "src_key_padding_mask": ("src",),
    "tgt_key_padding_mask": ("tgt",),
    "key_padding_mask": (),
}
#: They have an entry for each token of that input, and so are no sequence of their own.
_COMPANIONS = "labels", "position_ids", "token_type_ids"
_TOO_LITTLE = "it has too little padding to gain"


def mask_argument(module: nn.Module) -> str | None:
    """The argument of a module that holds the padding of its input, if it has one."""
    names = inspect.signature(type(module).forward).parameters
    found = [name for name in _INPUTS if name in names]
    # An encoder and a decoder each have their own, and get it themselves.
    return found[0] if len(found) == 1 else None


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
        finally:
            current.scope, scope.is_open = None, False
            self.why_not = self.why_not or (scope.why_not if scope.why_not != caches else None)
        if not self.declines(scope.why_not or (None if scope.has_skipped else scope.lack)):
            self.calls[ROUTED] += 1
            self._budget.learn(scope.masks)
        return map_instances(Followed, lambda x: x.whole(), output) if scope.masks else output

    def _marked(self, scope: Scope, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.mask is None or scope.why_not:
            return self.stock(*args, **kwargs)
        given = dict(zip(self.names, args, strict=False)) | kwargs
        if _strips_its_padding(self.module, given):
            scope.lack = "torch's encoder strips its own"
            if type(given.get("src")) is Lazy:
                scope.give_up(scope.lack)
            args, kwargs = mapped(Followed, lambda x: x.whole(), (args, kwargs))
        elif (marked := self._mark(scope, given)) is not None:
            x = marked.plain
            args = [marked if y is x else y for y in args]
            kwargs = {name: marked if y is x else y for name, y in kwargs.items()}
        return self.stock(*args, **kwargs)

    def _mark(self, scope: Scope, given: dict[str, Any]) -> Marked | None:
        assert self.mask is not None
        mask = mapped(Marked, Marked.whole, given.get(self.mask))
        if not (is_strided(mask) and mask.dim() == 2):
            return None
        if mask is scope.refused:
            return None
        if not scope.pays(mask.numel() - len(mask), *mask.shape):
            scope.lack = _TOO_LITTLE
            return None
        if in_checkpoint():
            scope.lack = "a checkpoint runs it"
            return None
        x, batch_first = self._input(given, mask)
        if isinstance(x, Followed):  # An outer module has marked it.
            return None
        if x is None:
            scope.lack = f"it is not clear which input its {self.mask} describes"
            return None
        if (tokens := _tokens(scope, mask, marks_real=self.mask == "attention_mask")) is None:
            scope.refused = mask
            return None
        scope.lack = "no dense layer gets its input's rows"
        return Marked.of(x, tokens, tokens.usual_axes(batch_first))

    def _input(self, given: dict[str, Any], mask: Tensor) -> tuple[Tensor | None, bool]:
        """The input that the mask describes, and whether its batch comes first."""
        assert self.mask is not None
        layouts = _layouts(self.module, self.mask)
        if mask.shape[0] == mask.shape[1] and not _is_documented(self.module):
            return None, True  # It may as well say which query sees which key.
        found = {
            name: (x, batch_first)
            for name, x in given.items()
            if (is_strided(x) or isinstance(x, Followed)) and name not in _COMPANIONS
            if "mask" not in name
            for batch_first in layouts
            if x.shape[:2] == (mask.shape if batch_first else mask.shape[::-1])
        }
        if named := [found[name] for name in _INPUTS[self.mask] if name in found]:
            return named[0]
        is_only = len({id(x) for x, _ in found.values()}) == 1
        if isinstance(self.module, nn.MultiheadAttention):
            is_only = is_only and len(found) == 3
        return found.get(next(iter(self.names), ""), (None, True)) if is_only else (None, True)


def _is_documented(module: nn.Module) -> bool:
    """Whether its forward is one of torch's or transformers', whose 2-D masks are (N, L)."""
    return type(module).forward.__module__.partition(".")[0] in ("torch", "transformers")


def _layouts(module: nn.Module, mask: str) -> tuple[bool, ...]:
    """The values that `batch_first` may have."""
    if mask == "attention_mask":
        return (True,)
    attentions = [x for x in module.modules() if isinstance(x, nn.MultiheadAttention)]
    return (attentions[0].batch_first,) if attentions and _is_documented(module) else (True, False)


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


def _tokens(scope: Scope, mask: Tensor, marks_real: bool) -> Tokens | None:
    """In torch's own masks, True or −∞ is padding."""
    if marks_real:
        real = mask > 0
        if not torch.equal(real, mask != 0):
            scope.lack = "its mask is one that is added to scores"
            return None
    else:
        real = mask != -torch.inf if mask.is_floating_point() else mask == 0
    for tokens in scope.masks:
        if torch.equal(tokens.real, real):
            return tokens
    if not scope.pays(real.numel() - int(real.sum()), *real.shape):
        scope.lack = _TOO_LITTLE
    elif not real.any(1).all():
        scope.lack = "a sample is all padding"
    else:
        scope.masks.append(Tokens(real))
        return scope.masks[-1]
    return None
