"""Switching the delta layers of a loaded model, and nothing else."""

from torch import nn

from ..routes import Routes
from .delta import DeltaLayer, is_delta_layer
from .recurrent import StrictPacking, is_recurrent_stack


def use_native_delta(model: nn.Module) -> Routes:
    """Run the gated delta rule of a Qwen3-Next, Qwen3.5 or related model on our CPU kernels.

    Packed sequences stay apart. Other models, and this one on other devices, keep their kernels.

    Returns:
        A handle whose `remove()` undoes this. It is also a context manager.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a loaded model.")
    layers = list(filter(is_delta_layer, model.modules()))
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no gated DeltaNet layer, as Qwen3-Next and Qwen3.5 do. "
            "For softmax attention, call use_attention."
        )
    handle = Routes()
    for layer in layers:
        handle.add(DeltaLayer, layer)
    for stack in filter(is_recurrent_stack, model.modules()):
        handle.add(StrictPacking, stack)
    return handle


def _mark(*_: object) -> None:
    """A hook that older pickles name."""
