"""Feature maps φ for linear attention, which weighs key j by φ(q_i)·φ(k_j)."""

from .base import ActivationFunctionFeatureMap, elu_feature_map
from .fourier_features import (
    Favor,
    GeneralizedRandomFeatures,
    RandomFourierFeatures,
    SmoothedRandomFourierFeatures,
)

__all__ = [
    "ActivationFunctionFeatureMap",
    "Favor",
    "GeneralizedRandomFeatures",
    "RandomFourierFeatures",
    "SmoothedRandomFourierFeatures",
    "elu_feature_map",
]
