"""Which route each module of transformers gets. The model's config and masks stay as they are."""

import inspect
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..._families import part_for
from ..._support.names import names_in
from ..._support.options import check_is_module
from ...functional.dense import linear
from ..counterpart import Counterpart
from ..padding import start
from ..routes.limits import obstacle
from ..routes.route import Route, Routes
from ..routes.torch_layers import Dense
from .attention import Attention
from .blocks import block_for
from .loss import CausalLoss, has_causal_loss
from .mixers import Mixer, is_mixer
from .packing import Packing, is_hybrid, packing_route
from .table import INTERFACE as INTERFACE
from .upkeep import Upkeep, needs_upkeep


def route_for(module: nn.Module) -> type[Route] | None:
    """The route that does this module's work, if it is one of transformers' that we know."""
    forward = type(module).forward
    if not inspect.unwrap(forward).__module__.startswith("transformers."):
        return None
    if forward is Conv1D.forward:
        return TransposedDense
    if is_mixer(module):
        return Mixer
    return Attention if INTERFACE in names_in(forward) else block_for(module)


def assistants_for(module: nn.Module) -> list[type[Route]]:
    helps = {
        Counterpart: part_for(module) is not None,
        Packing: is_hybrid(module) and any(map(is_mixer, module.modules())),
        Upkeep: needs_upkeep(module),
        CausalLoss: has_causal_loss(module),
    }
    return [kind for kind in helps if helps[kind]]


class TransposedDense(Dense):
    """GPT-2's Conv1D."""

    def compute(self, x: Tensor) -> Any:
        weight, bias = self.module.weight, self.module.bias
        if self.declines(obstacle(x, weight, bias)):
            return self.stock(x)
        return self.counted(linear, start(x), weight.t(), bias)


def use_native_delta(model: nn.Module) -> Routes:
    """Run the delta rule, Mamba scans and short convolutions of a model on our CPU kernels.

    Packed sequences stay apart. Other models, and this one on other devices, keep their kernels.

    Returns:
        A handle whose `remove()` undoes this. It is also a context manager.
    """
    check_is_module(model)
    layers = list(filter(is_mixer, model.modules()))
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no gated DeltaNet, KDA, Mamba or convolution layer. "
            "For softmax attention, call use_attention."
        )
    handle = Routes()
    for layer in layers:
        handle.add(Mixer, layer)
    for stack in filter(is_hybrid, model.modules()):
        handle.add(packing_route(stack), stack)
    return handle
