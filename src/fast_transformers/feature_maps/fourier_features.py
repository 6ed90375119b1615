"""Random feature maps, whose dot products estimate a kernel.

Below, t is softmax_temp, x' = √t·x, u = x'·omega and n is the stored n_dims.
"""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from .._support.options import whole_number
from ._random import RandomFeatureMap, orthogonal_matrix


@torch.no_grad()
def orthogonal_random_matrix_(w: Tensor) -> None:
    """Fill w (E, n) with standard normal columns that are orthogonal within each block of E."""
    if w.ndim != 2:
        raise ValueError(f"w must be a matrix, got shape {tuple(w.shape)}.")
    w.copy_(orthogonal_matrix(w.shape[0], w.shape[1], w.device))


class RandomFourierFeatures(RandomFeatureMap):
    """φ(x) = √(2/n)·[cos u, sin u], so that φ(x)·φ(y) estimates exp(−t‖x − y‖²/2).

    Args:
        query_dimensions: E, the width of one head.
        n_dims: The number of features; E by default.
        softmax_temp: t; 1/√E by default.
        orthogonal: Draw orthogonal directions, which lowers the variance.
        redraw: Draw a new omega every so many calls of `new_feature_map`, in eval mode too.
        deterministic_eval: Keep omega in eval mode.
        seed: Make omega a function of this seed and the number of calls so far, instead of
            drawing from torch's generator. In a distributed run it is 0 by default, so that the
            processes agree without communicating. Training and eval calls are counted apart, so
            one process may validate alone.

    A recomputation by activation checkpointing gets the omega of the call that it repeats. To be
    known again, a call with a seed or with redraw above 1 takes one number from torch's generator.
    """

    def forward(self, x: Tensor) -> Tensor:
        u = self._project(x)
        return (torch.cat([u.cos(), u.sin()], dim=-1) * math.sqrt(2 / self.n_dims)).to(x.dtype)


class SmoothedRandomFourierFeatures(RandomFourierFeatures):
    """n_dims − 1 Fourier features and the constant `smoothing`, whose square joins the kernel."""

    def __init__(
        self,
        query_dimensions: int,
        n_dims: int | None = None,
        softmax_temp: float | None = None,
        orthogonal: bool = False,
        smoothing: float = 1.0,
        redraw: int = 1,
        deterministic_eval: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        n = whole_number("n_dims", query_dimensions if n_dims is None else n_dims, 3) - 1
        super().__init__(
            query_dimensions, n, softmax_temp, orthogonal, redraw, deterministic_eval, seed=seed
        )
        self.smoothing = smoothing

    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.pad(super().forward(x), (0, 1), value=self.smoothing)


class Favor(RandomFourierFeatures):
    """Positive features whose dot product estimates exp(t·x·y) (Choromanski et al., 2021).

    φ(x) = [exp(u − o), exp(−u − o)] with o = ‖x'‖²/2 + ln(n)/2.

    `stabilize` keeps the features in range, each position on its own. Features that would
    overflow are scaled down. A query's features are scaled up, which cancels in attention but
    keeps its denominator far above eps.
    """

    def __init__(
        self,
        query_dimensions: int,
        n_dims: int | None = None,
        softmax_temp: float | None = None,
        orthogonal: bool = True,
        stabilize: bool = False,
        redraw: int = 1,
        deterministic_eval: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            query_dimensions,
            n_dims,
            softmax_temp,
            orthogonal,
            redraw,
            deterministic_eval,
            seed=seed,
        )
        self.stabilize = stabilize

    def _upgrade(self) -> None:
        if self.stabilize and not hasattr(self, "_drawn"):
            warnings.warn(
                "This Favor(stabilize=True) was saved by Idiap's library, which shifts features by "
                "a maximum over all positions. Here each stands alone, so outputs differ.",
                stacklevel=2,
            )
        super()._upgrade()

    def forward(self, x: Tensor) -> Tensor:
        u = self._project(x)
        squared_norm = x.to(u.dtype).square().sum(dim=-1, keepdim=True) * self.softmax_temp
        offset = (squared_norm + math.log(self.n_dims)) / 2
        if self.stabilize:
            ceiling = min(_log_max(x.dtype) - 1, _log_max(u.dtype) / 3)
            offset = torch.maximum(offset, u.abs().amax(dim=-1, keepdim=True) - ceiling)
        return torch.cat([u - offset, -u - offset], dim=-1).exp().to(x.dtype)

    def forward_queries(self, x: Tensor) -> Tensor:
        features = super().forward_queries(x)
        if not self.stabilize:
            return features
        floor = math.sqrt(torch.finfo(features.dtype).tiny)
        largest = features.amax(dim=-1, keepdim=True).clamp(min=floor)
        return features / largest * math.exp(_log_max(features.dtype) / 3)


def _log_max(dtype: torch.dtype) -> float:
    """The exponent range. Queries, keys and the sums over their products get a third each."""
    return math.log(torch.finfo(dtype).max)


class GeneralizedRandomFeatures(RandomFourierFeatures):
    """φ(x) = kernel_fn(u), with n_dims features."""

    def __init__(
        self,
        query_dimensions: int,
        n_dims: int | None = None,
        softmax_temp: float | None = 1.0,
        orthogonal: bool = True,
        kernel_fn: Callable[[Tensor], Tensor] = torch.relu,
        redraw: int = 1,
        deterministic_eval: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        n = 2 * whole_number("n_dims", query_dimensions if n_dims is None else n_dims)
        super().__init__(
            query_dimensions, n, softmax_temp, orthogonal, redraw, deterministic_eval, seed=seed
        )
        self.kernel_fn = kernel_fn

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel_fn(self._project(x).to(x.dtype))
