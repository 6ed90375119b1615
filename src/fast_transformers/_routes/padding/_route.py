"""The route that finds a call's padding mask, and gives ordinary tensors back at its end."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..._support.torch_internals.modes import is_watched, map_instances
from ..._support.torch_internals.tensors import ordinary
from ..route import ROUTED, Route
from ._lazy import Lazy, Scope, current
from ._rows import Tokens

# For each name, whether it marks the real tokens. In torch's own, True or −∞ is padding.
_MASKS = {
    "attention_mask": True,
    "src_key_padding_mask": False,
    "tgt_key_padding_mask": False,
    "key_padding_mask": False,
}
#: Below this many padded tokens, Python takes longer over lazy tensors than they save.
FEWEST_PADDED = 48


def mask_argument(module: nn.Module) -> str | None:
    """The argument of a module that holds the padding of all its rows, if it has one."""
    names = inspect.signature(type(module).forward).parameters
    found = [name for name in _MASKS if name in names]
    # An encoder and a decoder each have their own, and get it themselves.
    return found[0] if len(found) == 1 and "decoder_input_ids" not in names else None


class SkipPadding(Route):
    label = "skipping padding"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.name = mask_argument(self.module)
        self.names = list(inspect.signature(self.replaced).parameters)[1:]
        self.why_not: str | None = None

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if (scope := current.scope) is not None:
            return self._masked(scope, args, kwargs)
        if is_watched() or not ordinary():
            self.declines("a mode, a tracer or a transform follows the model")
            return self.stock(*args, **kwargs)
        scope = current.scope = Scope()
        # Its next step would need the padding, and compute all of this call again.
        caches = "it fills a cache" if kwargs.get("use_cache") else None
        scope.why_not = self.why_not or caches
        try:
            output = self._masked(scope, args, kwargs)
            scope.close()
        finally:
            current.scope, self.why_not = None, self.why_not if caches else scope.why_not
        if not self.declines(
            scope.why_not or (None if scope.skipped else "it found too little padding")
        ):
            self.calls[ROUTED] += 1
        return map_instances(Lazy, Lazy.whole, output) if scope.skipped else output

    def _masked(self, scope: Scope, args: Any, kwargs: dict[str, Any]) -> Any:
        before = scope.tokens
        if self.name is not None and not scope.why_not:
            mask = kwargs.get(self.name, dict(zip(self.names, args, strict=False)).get(self.name))
            scope.tokens = _tokens(scope, mask, _MASKS[self.name])
        try:
            return self.stock(*args, **kwargs)
        finally:
            scope.tokens = before


def _tokens(scope: Scope, mask: Any, marks_real: bool) -> Tokens | None:
    if not (isinstance(mask, Tensor) and ordinary(mask) and mask.dim() == 2):
        return None
    if marks_real:
        real = mask != 0
    else:
        real = mask != -torch.inf if mask.is_floating_point() else mask == 0
    for tokens in scope.known:
        if torch.equal(tokens.real, real):
            return tokens
    if real.numel() - int(real.sum()) < max(FEWEST_PADDED, 1) or not real.any(1).all():
        return None
    scope.known.append(Tokens(real))
    return scope.known[-1]
