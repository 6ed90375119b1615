"""The names by which a saved model refers to classes and functions. All are fixed.

A file can make nothing be imported, and no constructor run but those listed here.
"""

from typing import Any

import torch
from torch import nn

from .. import attention, classic, feature_maps, transformers
from .._layers.embeddings import Embeddings
from .._layers.layouts import OffsetRMSNorm
from .._layers.quantized import QuantizedEmbedding, QuantizedLinear
from .._layers.slots import FeedForward, NormPair
from ..attention_registry import AttentionRegistry
from ..backends.portable import swiglu, tanh_gelu
from ..feature_maps.base import FeatureMap, elu_feature_map

_ACTIVATIONS = "ELU GELU LeakyReLU Mish ReLU ReLU6 SELU SiLU Sigmoid Softplus Tanh"
_LAYERS = "Dropout Embedding Identity LayerNorm Linear RMSNorm ModuleDict ModuleList Sequential"
#: Each of these treats every token alone, as the functions do.
TOKENWISE = [getattr(nn, name) for name in f"{_ACTIVATIONS} {_LAYERS}".split()]
#: So do these, which published models bring.
SLOTS = FeedForward, NormPair, OffsetRMSNorm
_QUANTIZED = QuantizedLinear, QuantizedEmbedding
_FUNCTIONAL = "celu elu gelu hardswish leaky_relu mish relu relu6 selu sigmoid silu softplus tanh"
FUNCTIONS: dict[str, Any] = {
    **{name: getattr(nn.functional, name) for name in _FUNCTIONAL.split()},
    **{f"torch.{name}": getattr(torch, name) for name in ("exp", "relu", "sigmoid", "tanh")},
    "swiglu": swiglu,
    "tanh_gelu": tanh_gelu,
    "elu_plus_one": elu_feature_map(1).activation_function,
}


def constructed(language_model: type) -> dict[str, type]:
    """The classes that are built from their options."""
    ours = [
        getattr(x, name)
        for x in (attention, classic, feature_maps, transformers)
        for name in x.__all__
    ]
    modules = [x for x in ours if isinstance(x, type) and issubclass(x, nn.Module)]
    base = next(x for x in language_model.__mro__ if x.__module__.startswith("fast_transformers."))
    known = {
        kind.__name__: kind
        for kind in (*modules, *_QUANTIZED, *SLOTS, Embeddings, FeatureMap, base)
    }
    return known | {f"nn.{x.__name__}": x for x in (*TOKENWISE, nn.Conv1d, nn.GroupNorm)}


def users(language_model: type) -> dict[str, type]:
    """Registered attention types and the model's own class. Only a base's constructor runs."""
    known = {f"attention:{name}": AttentionRegistry[name][0] for name in AttentionRegistry.keys}
    return known | {"LanguageModel": language_model, language_model.__name__: language_model}
