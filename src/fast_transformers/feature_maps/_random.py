"""What all random feature maps share: the matrix omega, and when it is drawn."""

import math
import random
from typing import Any

import torch
from torch import Tensor

from .._autocast import without_autocast
from .._options import whole_number
from .base import FeatureMap


def orthogonal_matrix(
    rows: int, columns: int, device: torch.device | str, generator: torch.Generator | None = None
) -> Tensor:
    """Float32 (rows, columns): standard normal columns, orthogonal within each block of `rows`."""
    shape = (-(-columns // rows), rows, rows)
    normal = torch.randn(shape, dtype=torch.float32, device=device, generator=generator)
    directions, triangle = torch.linalg.qr(normal)
    # QR chooses its own signs, which would bias the directions; a positive diagonal undoes that.
    signs = triangle.diagonal(dim1=-2, dim2=-1)
    # Lengths come from the columns: unlike the rows', theirs are independent of the directions.
    blocks: Tensor = directions * normal.norm(dim=-2).copysign(signs)[:, None]
    return blocks.transpose(0, 1).flatten(1)[:, :columns].contiguous()


class RandomFeatureMap(FeatureMap):
    """A function of u = √softmax_temp · x·omega, with omega (E, n_dims // 2) drawn at random."""

    omega: Tensor

    def __init__(
        self,
        query_dimensions: int,
        n_dims: int | None = None,
        softmax_temp: float | None = None,
        orthogonal: bool = False,
        redraw: int = 1,
        deterministic_eval: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(whole_number("query_dimensions", query_dimensions))
        if softmax_temp is not None and not softmax_temp >= 0:
            raise ValueError(f"softmax_temp must be None or at least 0, got {softmax_temp!r}.")
        self.query_dimensions = query_dimensions
        self.n_dims = whole_number("n_dims", query_dimensions if n_dims is None else n_dims, 2)
        self.softmax_temp = query_dimensions**-0.5 if softmax_temp is None else softmax_temp
        self.orthogonal = orthogonal
        self.redraw = whole_number("redraw", redraw)
        self.deterministic_eval = deterministic_eval
        self.seed = seed
        self.register_buffer("omega", torch.zeros(self.query_dims, self.n_dims // 2))
        self._drawn = False
        self._calls = 0  # Modulo redraw, so that compiled code sees few values.
        self._seeded_calls = {"train": 0, "eval": 0}
        self._loaded: Tensor | None = None  # Stands in for a seed's first draw.

    def new_feature_map(self, device: torch.device | str) -> None:
        """Replace omega on calls 0, redraw, 2·redraw, ..., unless in deterministic eval."""
        if self.deterministic_eval and not self.training:
            self._draw_once(device)
            return
        # Activation checkpointing repeats a forward during the backward pass. That is the last
        # call over again, with the same random state, so it must not count.
        repeated = not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
        if self.seed is not None:
            mode = "train" if self.training else "eval"
            self._seeded_calls[mode] += not repeated
            number = (self._seeded_calls[mode] - 1) // self.redraw
            if number == 0 and self._loaded is not None:
                self.omega = self._loaded.to(device, self.omega.dtype)
            else:
                self.omega = self._draw(device, (mode, number))
        else:
            self._calls = (self._calls + (0 if repeated else 1)) % self.redraw
            if self._calls == 1 % self.redraw:
                self.omega = self._draw(device)
        self._drawn = True

    def _draw_once(self, device: torch.device | str) -> None:
        if not self._drawn:
            # In place, and only over zeros: a mirrored model shares the tensor.
            fresh = self._draw(device).to(self.omega.device)
            self.omega.copy_(torch.where(self.omega.any(), self.omega, fresh))
            self._drawn = True

    def _draw(self, device: torch.device | str, occasion: tuple[str, int] | None = None) -> Tensor:
        """A new omega. With a seed it depends on the seed and the occasion, and nothing else."""
        generator, source = None, device
        if self.seed is not None:
            mixed = random.Random(f"{self.seed} {occasion}").getrandbits(63)
            generator, source = torch.Generator().manual_seed(mixed), "cpu"
        rows, columns = self.omega.shape
        # A tensor made in inference mode could not be loaded into, or broadcast into, later.
        with torch.inference_mode(False):
            if self.orthogonal:
                omega = orthogonal_matrix(rows, columns, source, generator)
            else:
                omega = torch.randn(
                    rows, columns, dtype=torch.float32, device=source, generator=generator
                )
            return omega.to(device, self.omega.dtype)

    def _project(self, x: Tensor) -> Tensor:
        """u, in at least float32: exp and cos magnify its rounding errors."""
        if x.shape[-1] != self.omega.shape[0]:
            raise ValueError(
                f"The input is {x.shape[-1]} wide, but the feature map was built with "
                f"query_dimensions={self.omega.shape[0]}. Give it the width of one head."
            )
        dtype = torch.promote_types(x.dtype, torch.float32)
        with without_autocast(x):
            return x.to(dtype) @ (self.omega.to(dtype) * math.sqrt(self.softmax_temp))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if prefix + "omega" in state_dict and not self.omega.is_meta:
            # Loading counts as a draw, unless the saved model had not drawn yet.
            self._drawn = bool(self.omega.any())
            self._calls = int(self._drawn) % self.redraw
            self._seeded_calls = dict.fromkeys(self._seeded_calls, int(self._drawn))
            self._loaded = self.omega if self._drawn and self.seed is not None else None
