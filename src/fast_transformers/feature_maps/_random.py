"""What all random feature maps share: the matrix omega, and when it is drawn."""

import random
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._support.autocast import without_autocast
from .._support.options import whole_number
from .._support.torch_internals.backward import after_backward, in_checkpoint, recomputing_node
from .._support.torch_internals.modes import without_dispatch_modes
from .._support.torch_internals.tracing import is_eager, is_exporting
from ._history import History, Source, not_recomputed
from .base import FeatureMap

_NO_GRAPH = "Random features with a seed, or in a distributed run, have a generator of their own."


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
    _saved_as: ClassVar = {
        name: name.lstrip("_") for name in ("_drawn", "_calls", "_seeded_calls", "_loaded")
    }

    _counts_calls = True  # So no recording can stand for one.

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
        self._history = History()

    @property
    def _seed(self) -> int | None:
        """Ranks seed torch differently, for the sake of dropout, but must agree on the features."""
        if self.seed is None and dist.is_available() and dist.is_initialized():
            return 0 if dist.get_world_size() > 1 and not is_exporting() else None
        return self.seed

    def new_feature_map(self, device: torch.device | str) -> None:
        """Replace omega on calls 0, redraw, 2·redraw, ..., unless in deterministic eval."""
        if self.deterministic_eval and not self.training:
            self._draw_once()
        elif is_eager():
            self._advance_or_repeat(device)
        elif self._seed is not None and torch.compiler.is_dynamo_compiling():
            torch.compiler.disable(self._advance_or_repeat, reason=_NO_GRAPH)(device)
        else:
            self.omega = self._omega_from(self._advance(), device)
            if self.redraw > 1 and torch.compiler.is_dynamo_compiling() and not is_exporting():
                self.omega = not_recomputed(self.omega)

    def _advance(self) -> Source:
        """Count a call, and say where its omega comes from."""
        self._drawn = True
        if self._seed is None:
            self._calls = (self._calls + 1) % self.redraw
            return None if self._calls == 1 % self.redraw else self.omega
        mode = "train" if self.training else "eval"
        self._seeded_calls[mode] += 1
        return mode, (self._seeded_calls[mode] - 1) // self.redraw

    def _omega_from(self, source: Source, device: torch.device | str) -> Tensor:
        if isinstance(source, Tensor):
            return source
        if source is not None and source[1] == 0 and self._loaded is not None:
            return self._loaded.to(device, self.omega.dtype)
        return self._draw(device, source)

    def _advance_or_repeat(self, device: torch.device | str) -> None:
        """A recomputation runs the same operators as its call did, and counts for nothing."""
        node, history = recomputing_node(), self._history
        if node is None:
            self._restore()
        # Where every call draws from torch's generator, omega itself serves as the ticket.
        fresh = self._draw(device) if self._seed is None and self.redraw == 1 else None
        ticket = _ticket(fresh)
        if node is None:
            source = self._advance()
            history.record(ticket, source)
        else:
            source = history.recall(ticket, node)
            if history.present is None:
                history.present = self.omega
            after_backward(self._restore)
        self.omega = self._omega_from(source, device) if fresh is None else fresh

    def _restore(self) -> None:
        """Put back the omega that a recomputation set aside."""
        history = self._history
        if history.present is not None:
            self.omega, history.present = history.present, None

    def _draw_once(self) -> None:
        """Deterministic eval takes no ticket: it uses omega as it is."""
        if not is_eager():
            if not self._drawn:
                self._fill(self._draw("cpu"))
            return
        self._restore()
        node, history = recomputing_node(), self._history
        if node is not None and node < history.since:
            raise RuntimeError(
                "A forward in eval mode is being recomputed, but its random features have been "
                "redrawn since. Run its backward before the next forward in training mode."
            )
        # Selective checkpointing must not see operators that no recomputation will run.
        with without_dispatch_modes():
            if not self._drawn:
                history.before_first_draw = torch.get_rng_state()
                self._fill(self._draw("cpu"))
            elif (
                node is not None
                and (before := history.before_first_draw) is not None
                and torch.equal(torch.get_rng_state(), before)
            ):
                self._draw("cpu")  # Whatever draws next must find the state that it did then.

    def _fill(self, fresh: Tensor) -> None:
        # In place, and only over zeros: a mirrored model shares the tensor.
        self.omega.copy_(torch.where(self.omega.any(), self.omega, fresh.to(self.omega.device)))
        self._drawn = True

    def _draw(self, device: torch.device | str, occasion: tuple[str, int] | None = None) -> Tensor:
        """A new omega. With a seed it depends on the seed and the occasion, and nothing else."""
        generator, source = None, device
        if self._seed is not None:
            mixed = random.Random(f"{self._seed} {occasion}").getrandbits(63)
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
            u: Tensor = x.to(dtype) @ (self.omega.to(dtype) * self.softmax_temp**0.5)
        return u

    def _upgrade(self) -> None:
        self._history = History()
        if not hasattr(self, "_drawn"):  # Idiap's library counts from -1, without end.
            self._drawn = self._calls >= 0
            self._calls = (self._calls + 1) % self.redraw
            self._seeded_calls = {"train": 0, "eval": 0}
            self._loaded = None

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        self._restore()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if prefix + "omega" in state_dict and not self.omega.is_meta:
            # Loading counts as a draw, unless the saved model had not drawn yet.
            self._drawn = bool(self.omega.any())
            self._calls = int(self._drawn) % self.redraw
            self._seeded_calls = dict.fromkeys(self._seeded_calls, int(self._drawn))
            self._loaded = self.omega if self._drawn and self.redraw > 1 else None


def _ticket(omega: Tensor | None) -> object:
    """Random numbers that tell one call from the others: some of a fresh omega, or a new one."""
    numbers = torch.randint(2**62, (1,), device="cpu") if omega is None else omega
    # Only a checkpoint needs the values, and reading them would wait for a GPU.
    return numbers.flatten()[:8].tolist() if in_checkpoint() and not numbers.is_meta else None
