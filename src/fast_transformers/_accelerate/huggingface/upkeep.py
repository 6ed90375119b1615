"""Two things that happen to a model of transformers after it was routed, on its way to training."""

from operator import is_
from typing import Any

from torch import nn

from ..._layers.quantized import Quantized
from ..routes.adapters import Lora, is_lora
from ..routes.route import Route, Routes, put_back

_Place = tuple[dict[str, Any], str, Any]  # A dictionary, a key, and what it held.


def needs_upkeep(module: nn.Module) -> bool:
    """For the outermost module that every forward of the layers goes through."""
    if getattr(module, "base_model", None) is not module:
        return False
    return bool(getattr(module, "use_kernels", False)) or any(
        isinstance(x, Quantized) for x in module.modules()
    )


class Upkeep(Route):
    """Before each forward, it routes the modules that have lost their route or just come.

    With the `kernels` package, `train` and `eval` delete the own `forward` of each norm. And PEFT
    wraps int8 layers after `quantize`, whose handle is never removed.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._places: list[Any] | None = None  # Their dictionaries, keys and values.

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        places = self._places
        if places is None or not all(map(is_, map(dict.get, *places[:2]), places[2])):
            found = [place for x in self.module.modules() for place in _tend(x)]
            self._places = [[place[i] for place in found] for i in range(3)]
        return self.stock(*args, **kwargs)


def _tend(module: nn.Module) -> list[_Place]:
    """Routes the module if it should be, and lists where a change would call for that again."""
    own = vars(module)
    places: list[_Place] = [
        (module._modules, name, x)
        for name, x in module.named_children()
        if isinstance(x, Quantized)
    ]
    if "forward" not in own and is_lora(module) and isinstance(module.base_layer, Quantized):
        Routes().add(Lora, module)
    if hasattr(module, "kernel_layer_name"):
        put_back(module)
        places.append((own, "forward", own.get("forward")))
    return places
