"""Running a model in eval mode, while other threads still see it training."""

from types import MethodType
from typing import TypeVar

from torch import nn

from .._layers.dense import dropout_rate
from ..recurrent.twin import Follower

_Module = TypeVar("_Module", bound=nn.Module)


def in_eval_mode(model: _Module) -> _Module:
    """The model itself if it is, or else a second tree of modules over its weights and hooks."""
    if not any(module.training for module in model.modules()):
        return model
    twin = without_training(Follower(model, lambda *_: None).twin)
    pairs = zip(*(x.named_modules(remove_duplicate=False) for x in (model, twin)), strict=True)
    for (path, module), (_, other) in pairs:
        for name, value in vars(module).items():
            if isinstance(value, MethodType) and value.__self__ is module:
                vars(other)[name] = MethodType(value.__func__, other)
            elif name == "forward" and any(map(dropout_rate, module.modules())):
                raise ValueError(
                    f"{path or 'The model'} has a patched forward, in which dropout would stay on. "
                    "Call model.eval() first."
                )
    return twin  # type: ignore[return-value]


def without_training(twin: nn.Module) -> nn.Module:
    """Not by `eval`, in which an adapter may merge weights that the twin shares."""
    for module in twin.modules():
        module.training = False
    return twin
