"""Whether a language model's recurrent steps are certain to compute what its forward does."""

import math
import re
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from .._layers.embeddings import Embeddings
from .._layers.quantized import Quantized
from .._replay.steps import is_heard
from .._support.plain import is_plain, shipped_methods
from .._support.torch_internals.modules import MODULE_CALL, has_global_hooks, has_hooks
from ..attention import InnerAttention
from ..feature_maps.base import FeatureMap
from ..recurrent.twin import Follower
from ..utils import _recurrent_class
from ._evaluation import without_training
from ._saved_names import FUNCTIONS, SLOTS, TOKENWISE
from ._trials import has_foreign_type, steps_otherwise

_RECAST = re.compile(r"encoder(\.layers\.\d+(\.attention)?)?")


def calls_own_forward(model: Any, base: type) -> bool:
    """Whether a call of the model runs the forward of `base`, and nothing around it."""
    is_own = all(getattr(type(model), name) is getattr(base, name) for name in MODULE_CALL)
    is_own = is_own and bool(shipped_methods(base)) and "forward" not in vars(model)
    return is_own and not has_hooks(model) and not has_global_hooks()


def stepping_twin(model: Any, base: type) -> Any:
    """The model, of a subclass of `base`, with a recurrent encoder. None unless that is equal."""
    if not calls_own_forward(model, base):
        return None
    if any(has_hooks(x) or is_heard(x) for x in model.modules()):
        return None
    names = "embedding", "encoder", "head", *({"input_layer"} & model._modules.keys())
    if not all(_is_known(getattr(model, name), name) for name in names):
        return None
    if _rows(model.head, "out_features") > _rows(model.embedding, "num_embeddings"):
        return None  # A step does not check the tokens that it chose itself.
    if any(map(steps_otherwise, filter(has_foreign_type, model.modules()))):
        return None
    try:
        return without_training(Follower(model, _recast).twin)
    except TypeError:  # A part has no recurrent form.
        return None


def _rows(module: nn.Module, size: str) -> float:
    """Those of the weight of its last layer that has such a size."""
    layers: list[Any] = [x for x in module.modules() if hasattr(x, size)]
    return len(layers[-1].weight) if layers else math.inf


def _recast(module: nn.Module, path: tuple[str, ...]) -> type[nn.Module] | None:
    return _recurrent_class(module, path[1:]) if path[:1] == ("encoder",) else None


def _is_known(module: Any, path: str) -> bool:
    """Whether tokens meet in it through attention alone, and it cannot tell their positions."""
    if parametrize.is_parametrized(module):
        return parametrize.type_before_parametrizations(module) in TOKENWISE
    if isinstance(module, InnerAttention) and path.endswith("inner_attention"):
        if "attend" in vars(module):
            return False
        if not type(module).__module__.startswith("fast_transformers."):
            return True  # A type with a rule promises just that.
    elif "inner_attention." in path and (
        isinstance(module, FeatureMap) or path.endswith("convolution")
    ):
        return isinstance(module, FeatureMap) or is_plain(module)
    elif path == "input_layer":  # A step tells it the positions, and has not checked them.
        rows = _rows(module, "num_embeddings")
        if type(module) is not Embeddings or rows < getattr(module.positions, "num_embeddings", 0):
            return False
    elif not (
        _RECAST.fullmatch(path)
        or type(module) in (*TOKENWISE, *SLOTS)
        or isinstance(module, Quantized)
    ):
        return False
    activation = vars(module).get("activation")
    return (
        is_plain(module)
        and (activation is None or activation in FUNCTIONS.values())
        and len(getattr(module, "normalized_shape", ())) <= 1
        and all(
            _is_known(x, f"{path}.{name}") for name, x in module._modules.items() if x is not None
        )
    )
