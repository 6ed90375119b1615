"""The interface of a feature map, and the default one: elu(x) + 1."""

__all__ = ["ActivationFunctionFeatureMap", "FeatureMap", "elu_feature_map"]

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._support.configured import Configured
from .._support.plain import is_plain


class FeatureMap(Configured):
    """Maps queries and keys (..., query_dims) to features (..., F).

    Subclasses supply `new_feature_map` and `forward`.
    """

    def __init__(self, query_dims: int) -> None:
        super().__init__()
        self.query_dims = query_dims

    def new_feature_map(self, device: torch.device | str) -> None:
        """Start a new sequence: a random map may draw new features on `device`."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """The features of x."""
        raise NotImplementedError

    def forward_queries(self, x: Tensor) -> Tensor:
        """The features of queries."""
        features: Tensor = self(x)
        return features

    def forward_keys(self, x: Tensor) -> Tensor:
        """The features of keys."""
        features: Tensor = self(x)
        return features

    @classmethod
    def factory(cls, *args: Any, **kwargs: Any) -> Callable[[int], "FeatureMap"]:
        """The picklable function d ↦ cls(d, *args, **kwargs), which attentions take."""
        return partial(_build, cls, args, kwargs)


def _build(
    cls: type[FeatureMap], args: tuple[Any, ...], kwargs: dict[str, Any], query_dims: int
) -> FeatureMap:
    return cls(query_dims, *args, **kwargs)


class ActivationFunctionFeatureMap(FeatureMap):
    """φ(x) = activation_function(x)."""

    def __init__(self, query_dims: int, activation_function: Callable[[Tensor], Tensor]) -> None:
        super().__init__(query_dims)
        self.activation_function = activation_function

    def new_feature_map(self, device: torch.device | str) -> None:
        """Nothing here is random."""

    def forward(self, x: Tensor) -> Tensor:
        return self.activation_function(x)


def _elu_plus_one(x: Tensor) -> Tensor:
    # Adding 1 to elu(x) would cancel: in bfloat16 it gives exactly 0 from x = -7 down.
    # x.clamp(max=0) has no gradient at 0 from torch 2.14 on.
    positive = torch.relu(x)
    return positive + (x - positive).exp().to(x.dtype)


elu_feature_map = ActivationFunctionFeatureMap.factory(_elu_plus_one)
"""The factory of φ(x) = elu(x) + 1."""


def is_plain_elu(module: object) -> bool:
    """Whether a fused elu(x) + 1 can stand in for `module` without anybody noticing."""
    return (
        is_plain(module, ActivationFunctionFeatureMap)
        and module.activation_function is _elu_plus_one
    )
