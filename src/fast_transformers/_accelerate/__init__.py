"""One line that puts a model on our kernels.

Modules whose work we know get a route that does it. Any other may call torch's attention from
anywhere, so a TorchFunctionMode watches its forward, and only that: it slows every call to torch.
"""

from torch import nn

from .._support.options import check_is_module, flag
from ._choice import route_model
from ._handle import Acceleration
from ._quantize import quantize

__all__ = ["accelerate", "quantize"]


def accelerate(model: nn.Module, skip_padding: bool = False) -> Acceleration:
    """Run a model's attention and dense layers on our CPU kernels, wherever those are faster.

    It works in place, in inference and training. Results stay the same within rounding, though
    dropout draws other masks. Other models, other devices and the state dict are unaffected.

    Args:
        model: Any module: your own, torch's or one from transformers. The convolutions of an image
            model stay as they are.
        skip_padding: Compute only the real tokens of a padded batch. Padded positions then give
            finite numbers that mean nothing. A model that needs them is left alone.

    Returns:
        A handle whose `remove()` undoes this. It is also a context manager, and printing it shows
        what was routed, and what was left and why.
    """
    check_is_module(model)
    handle = Acceleration(type(model).__name__)
    route_model(model, handle, flag("skip_padding", skip_padding))
    return handle
