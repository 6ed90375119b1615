"""The route of PEFT's LoRA layer, which is known by its code: PEFT is never imported."""

from typing import Any

from torch import Tensor, nn

from ..._layers.dense import dropout_rate
from ..._layers.quantized import QuantizedLinear
from ..._layers.quantized_weight import Int8Weight
from ..._support.names import names_in
from ...functional import dense, int8
from .limits import obstacle
from .route import ROUTED, stacked
from .torch_layers import is_bare
from .watch import Watched, under

#: All that its forward may mention, if it still is what we take it for.
_NAMES = frozenset(
    """_check_forward_args pop VARIANT_KWARG_KEYS disable_adapters merged unmerge base_layer
    _mixed_batch_forward dtype lora_A keys active_adapters lora_B lora_dropout scaling
    _cast_input_dtype weight lora_variant forward to""".split()
)


def is_lora(module: Any) -> bool:
    forward = getattr(type(module), "forward", None)
    home = getattr(forward, "__globals__", {}).get("__name__")  # A wrapper copies `__module__`.
    return home == "peft.tuners.lora.layer" and names_in(forward) == _NAMES


class Lora(Watched):
    """base(x) + scaling · B A dropout(x), where the last product also makes the sum."""

    label = "low-rank adapter"

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or type(args[0]) is not Tensor or obstacle(args[0]):
            return super().run(*args, **kwargs)
        return under(None, self._compute, args, {})

    def run_watched(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().run(*args, **kwargs)

    def _compute(self, x: Tensor) -> Any:
        layer = self.module
        if layer.disable_adapters or layer.merged:
            return self.stock(x)
        names = [name for name in layer.active_adapters if name in layer.lora_A]
        if not all(map(self._is_usual, names)):
            return super().run(x)
        if len(names) == 1 and (y := self._with_int8_base(x, names[0])) is not None:
            return y
        y = layer.base_layer(x)
        dtype = y.dtype
        for name in names:
            down, up = layer.lora_A[name], layer.lora_B[name]
            x = layer._cast_input_dtype(x, down.weight.dtype)
            dropped = dense.activate(x, "none", dropout_rate(layer.lora_dropout[name]))
            thin = dense.linear(dropped, down.weight) * layer.scaling[name]
            y = self.counted(dense.linear, thin, up.weight, addend=y)
        return y.to(dtype)

    def _with_int8_base(self, x: Tensor, name: str) -> Tensor | None:
        """The whole layer as one operator, if nobody could miss the call of its base."""
        layer, base = self.module, self.module.base_layer
        scale, down, up = layer.scaling[name], layer.lora_A[name].weight, layer.lora_B[name].weight
        if (
            type(base) is not QuantizedLinear
            or not is_bare(base, nn.Linear)
            or dropout_rate(layer.lora_dropout[name])
            or not isinstance(scale, (float, int))
            or not int8.suits_adapted(x, base.bias, down, up, (base.out_features, base.in_features))
            or not (isinstance(base.weight, Int8Weight) and base.weight.packed.is_cpu)
        ):
            return None
        y = self.counted(int8.adapted, x, base.weight.packed, base.bias, down, up, float(scale))
        for route in stacked(base):  # An adapter that came later is in no report, but its base is.
            route.calls[ROUTED] += 1
        return y  # type: ignore[no-any-return]

    def _is_usual(self, name: str) -> bool:
        layer = self.module
        dropout, matrices = layer.lora_dropout[name], (layer.lora_A[name], layer.lora_B[name])
        return (
            name not in layer.lora_variant
            and (is_bare(dropout, nn.Identity) or is_bare(dropout, nn.Dropout))
            and all(type(x) is nn.Linear and is_bare(x, nn.Linear) for x in matrices)
            and all(x.bias is None for x in matrices)
        )
