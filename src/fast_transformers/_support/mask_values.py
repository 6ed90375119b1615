"""What the matrices of a mask say, taken together."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from . import devices
from .torch_internals.tracing import assert_in_graph, is_eager

FLOAT_MATRICES = ("float_matrix", "additive_matrix_finite", "additive_matrix")
_FINITE_BLOCK = -1e24
_NO_WEIGHT = -80.0  # Two biases below this agree: exp() of either is lost in float32.
_Axis = TypeVar("_Axis")


class MaskError(ValueError, RuntimeError):
    """A mask of the wrong size or kind. Existing programs catch it under either base."""


def has_values(x: Tensor) -> bool:
    """Whether Python could branch on the values, if need be by waiting for a device."""
    return is_eager() and not x.is_meta


def can_read(x: Tensor) -> bool:
    """Whether Python may branch on the values inside a call, which must never stall a GPU."""
    return is_eager() and not devices.is_gpu(x)


def require(holds: Tensor | bool, message: str, error: type[Exception] = MaskError) -> None:
    """Raises unless a fact about a mask holds. A compiled graph or a GPU checks it by itself."""
    if isinstance(holds, Tensor) and (torch.compiler.is_compiling() or devices.is_gpu(holds)):
        assert_in_graph(holds, message)
    elif not holds:
        raise error(message)


def prefixes(lengths: Tensor, width: int) -> Tensor:
    """Bool (..., width): j < lengths[...]."""
    return torch.arange(width, device=lengths.device) < lengths[..., None]


def row_lengths(allowed: Tensor) -> Tensor:
    if (allowed[..., 1:] > allowed[..., :-1]).any():
        raise ValueError("The mask has no lengths: in some row a True follows a False.")
    return allowed.sum(-1)


def is_triangle(allowed: Tensor) -> Tensor | bool:
    """Whether it is 2-D, and row i allows exactly the first i + 1 columns."""
    if allowed.dim() != 2 or allowed.shape[0] > allowed.shape[1]:
        return False
    return (allowed == torch.ones_like(allowed).tril()).all()


def is_full(allowed: Tensor, bias: Tensor | None) -> bool:
    """Whether all is allowed, with no bias. A GPU's `Reading` keeps even a bias of zeros."""
    return (bias is None or not (bias.requires_grad or bias.any())) and bool(allowed.all())


def from_bools(name: str, allowed: Tensor) -> Tensor:
    """One of FLOAT_MATRICES."""
    if name == "float_matrix":
        return allowed.float()
    blocked = -torch.inf if name == "additive_matrix" else _FINITE_BLOCK
    return torch.zeros_like(allowed, dtype=torch.float32).masked_fill_(~allowed, blocked)


def as_bias(name: str, matrix: Tensor) -> Tensor:
    """One of FLOAT_MATRICES as a bias. A weight w is the bias log w."""
    if not isinstance(matrix, Tensor) or (matrix.dtype == torch.bool and name != "float_matrix"):
        raise MaskError(f"its {name} must be a float tensor.")
    matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    if name == "additive_matrix":
        return matrix
    if name == "additive_matrix_finite":
        return matrix.masked_fill(matrix < _FINITE_BLOCK / 2, -torch.inf)
    require(~(matrix < 0).any(), "its float_matrix holds a negative weight.")
    return matrix.where(matrix != 0, 1).log().masked_fill(matrix == 0, -torch.inf)


class Reading:
    """Starts from bool_matrix. Another matrix decides the entries at which it has been changed."""

    def __init__(self, allowed: Tensor, structure: Tensor | None) -> None:
        if not isinstance(allowed, Tensor) or allowed.dtype != torch.bool:
            raise MaskError("its bool_matrix must be a bool tensor.")
        self.allowed, self.structure = allowed, structure
        self.changes: tuple[Tensor, Tensor] | None = None  # Where, and to what bias.

    def add(self, name: str, bias: Tensor, origin: Tensor | None) -> None:
        """`origin` is the bool matrix that `bias` was derived from, if not the present one."""
        bias = devices.sent(bias, self.allowed.device)
        if origin is None:
            origin = self._fit(name, bias)
        origin = origin.to(bias.device)
        changed = torch.where(origin, bias != 0, bias != -torch.inf)
        if bias.requires_grad and torch.is_grad_enabled():  # Even a bias of 0 needs its gradient.
            changed = changed | (origin & self._fit(name, bias))
        if origin.shape == self.allowed.shape:  # Where bool_matrix has moved on, it decides.
            changed = changed & (origin == self.allowed)
        self._change(name, changed, bias)

    def add_lengths(self, lengths: Tensor, origin: Tensor | None) -> None:
        """`origin` is what the lengths were before any edit, if not those of bool_matrix."""
        lengths = torch.as_tensor(lengths, device=self.allowed.device)
        origin = self.allowed.sum(-1) if origin is None else origin.to(lengths.device)
        if lengths.shape != origin.shape:
            raise MaskError(f"its lengths are {tuple(lengths.shape)}, not one for each row.")
        changed = lengths != origin
        if not can_read(changed) or changed.any():
            rows = from_bools("additive_matrix", prefixes(lengths, self.allowed.shape[-1]))
            self._change("lengths", changed[..., None].expand_as(rows), rows)

    def check_lengths(self, lengths: Tensor) -> None:
        """Lengths of another shape, such as those of segments, say nothing about the rows."""
        if isinstance(lengths, Tensor) and lengths.shape == self.allowed.shape[:-1]:
            counts = lengths.to(self.allowed.device).clamp(max=self.allowed.shape[-1])
            require((counts == self.allowed.sum(-1)).all(), "its lengths contradict bool_matrix.")

    def result(self) -> tuple[Tensor, Tensor | None]:
        """Where attention is allowed, and the bias if there is one. Later edits reach neither."""
        if self.changes is None:
            return self.allowed.clone(), None
        changed, bias = self.changes
        allowed = self._fit("bias", bias)
        if self.structure is not None and self.structure.shape == self.allowed.shape:
            closed = _lined_up(self.structure.to(bias.device), bias) & ~allowed
            reopened = closed & changed & (bias > _NO_WEIGHT)
            require(~reopened.any(), "its bool_matrix blocks what another of its matrices allows.")
        bias = bias.where(changed, from_bools("additive_matrix", allowed))
        pattern = bias != -torch.inf
        if can_read(bias) and not bias.requires_grad and not bias.where(pattern, 0).any():
            return pattern, None
        return pattern, bias

    def _change(self, name: str, changed: Tensor, bias: Tensor) -> None:
        if can_read(changed) and not changed.any():
            return
        self._fit(name, bias)
        if self.changes is not None:
            before, other = (_lined_up(x, bias) for x in self.changes)
            _check_broadcast(name, bias, other)
            wide = torch.promote_types(bias.dtype, other.dtype)
            bias, other = bias.to(wide), other.to(wide)
            agree = torch.isclose(bias, other, 1e-4, 1e-4) | (bias.maximum(other) < _NO_WEIGHT)
            require(
                (agree | ~(changed & before)).all(),
                f"its {name} and another of its matrices were both changed, and disagree.",
            )
            changed, bias = changed | before, bias.where(changed, other)
        self.changes = changed, bias

    def _fit(self, name: str, bias: Tensor) -> Tensor:
        """bool_matrix, in a shape that broadcasts with `bias`."""
        allowed = _lined_up(self.allowed, bias)
        _check_broadcast(name, bias, allowed)
        return allowed


def _lined_up(matrix: Tensor, other: Tensor) -> Tensor:
    """(N, L, S) as (N, 1, L, S), if `other` has an axis of heads."""
    return matrix[:, None] if matrix.dim() == 3 and other.dim() == 4 else matrix


def paired_axes(shape: Sequence[int], other: Sequence[_Axis]) -> list[tuple[int, _Axis]]:
    """The axes that broadcasting matches, from the last. torch 2.9 traces a `zip` as strict."""
    return [(shape[-i], other[-i]) for i in range(1, min(len(shape), len(other)) + 1)]


def _check_broadcast(name: str, matrix: Tensor, other: Tensor) -> None:
    sizes = paired_axes(matrix.shape, other.shape)
    if any(a != b and a != 1 and b != 1 for a, b in sizes):
        raise MaskError(f"its {name} is {tuple(matrix.shape)}, but its shape {tuple(other.shape)}.")
