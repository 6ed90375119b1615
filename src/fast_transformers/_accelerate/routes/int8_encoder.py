"""torch's TransformerEncoder gives zeros for its padding, but only if its weights are plain."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..._layers.quantized_weight import Int8Weight
from .watch import Unwatched


class Int8Encoder(Unwatched):
    """Runs torch's own forward, which so decides as it would have for the floats."""

    def compute(self, /, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(_AsFloats(self.module), *args, **kwargs)


class _AsFloats:
    """A module whose int8 weights look like plain tensors. Calls go to the module itself."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if isinstance(value, nn.Module):
            return _AsFloats(value)
        return value.like if isinstance(value, Int8Weight) else value

    def __getitem__(self, index: int) -> "_AsFloats":
        return _AsFloats(self._module[index])

    def __iter__(self) -> Iterator[nn.Module]:
        yield from self._module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)
