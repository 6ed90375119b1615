"""The one model of a mask: what it allows at the time of a call, and its bias."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._support.devices import sent
from .._support.values import MaskError, can_read, require
from .pattern import as_bools, find_pattern

FLOAT_MATRICES = "float_matrix", "additive_matrix_finite", "additive_matrix"
FINITE_BLOCK = -1e24
_NO_WEIGHT = -80.0  # Two biases below this agree: exp() of either is lost in float32.


class MatrixError(MaskError):
    """A fault among a mask's own matrices. The mask does not know which argument it is."""


class Reading(NamedTuple):
    """It holds `allowed`, or else the `lengths` of its rows, or else nothing but its `kind`."""

    shape: tuple[int, ...]
    device: torch.device | str | None
    kind: str | None = None  # "all" or "causal", or "" if it is known to be neither.
    lengths: Tensor | None = None
    allowed: Tensor | None = None
    bias: Tensor | None = None  # −inf where not allowed. A graph keeps even one of zeros.

    def matrix(self) -> Tensor:
        if self.allowed is not None:
            return self.allowed
        if self.lengths is not None:
            return prefixes(self.lengths, self.shape[1])
        ones = torch.ones((), dtype=torch.bool, device=self.device).expand(self.shape)
        return ones if self.kind == "all" else ones.tril()

    def has_no_bias(self) -> bool:
        bias = self.bias
        return bias is None or as_bools(bias).dtype == torch.bool

    def is_full(self) -> Tensor | bool:
        if self.lengths is not None:
            return (self.lengths >= self.shape[1]).all()
        if self.allowed is not None and self.kind is None:
            return self.allowed.all()
        return self.kind == "all" or (self.kind == "causal" and self.shape[-1] <= 1)

    def is_triangle(self) -> Tensor | bool:
        """Whether it is 2-D, and row i allows exactly the first i + 1 columns."""
        if len(self.shape) != 2 or self.shape[0] > self.shape[1]:
            return False
        if self.lengths is not None:
            rows = torch.arange(1, self.shape[0] + 1, device=self.device)
            return (self.lengths.clamp(max=self.shape[1]) == rows).all()
        if self.allowed is not None and self.kind is None:
            return (self.allowed == torch.ones_like(self.allowed).tril()).all()
        return self.kind == "causal" or (
            self.kind == "all" and (self.shape[1] <= 1 or not self.shape[0])
        )


def of_matrix(allowed: Tensor, bias: Tensor | None = None, kind: str | None = None) -> Reading:
    """With the structure that its values show, where they can be read."""
    if kind is None and allowed.dim() == 2 and allowed.numel() and can_read(allowed):
        found = find_pattern(allowed[None, None], padding=False, bands=False)
        kind = "" if found is None else "causal" if found.causal else "all"
    return Reading(allowed.shape, allowed.device, kind, None, allowed, bias)


def prefixes(lengths: Tensor, width: int) -> Tensor:
    """Bool (..., width): j < lengths[...]."""
    return torch.arange(width, device=lengths.device) < lengths[..., None]


def row_lengths(allowed: Tensor) -> Tensor:
    if (allowed[..., 1:] > allowed[..., :-1]).any():
        raise ValueError("The mask has no lengths: in some row a True follows a False.")
    return allowed.sum(-1)


def from_bools(name: str, allowed: Tensor) -> Tensor:
    """One of FLOAT_MATRICES."""
    if name == "float_matrix":
        return allowed.float()
    blocked = -torch.inf if name == "additive_matrix" else FINITE_BLOCK
    return torch.zeros_like(allowed, dtype=torch.float32).masked_fill_(~allowed, blocked)


def as_bias(name: str, matrix: Tensor) -> Tensor:
    """One of FLOAT_MATRICES as a bias. A weight w is the bias log w."""
    if not isinstance(matrix, Tensor) or (matrix.dtype == torch.bool and name != "float_matrix"):
        raise MatrixError(f"its {name} must be a float tensor.")
    matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    if name == "additive_matrix":
        return matrix
    if name == "additive_matrix_finite":
        return matrix.masked_fill(matrix < FINITE_BLOCK / 2, -torch.inf)
    require(~(matrix < 0).any(), "its float_matrix holds a negative weight.", MatrixError)
    return matrix.where(matrix != 0, 1).log().masked_fill(matrix == 0, -torch.inf)


def decide(allowed: Tensor, built: Reading | None, others: Sequence[tuple[str, Tensor]]) -> Reading:
    """Of the other matrices, as biases, the one that differs from bool_matrix decides.

    `built` is what the constructor made. Later edits do not reach the result.
    """
    if not isinstance(allowed, Tensor) or allowed.dtype != torch.bool:
        raise MatrixError("its bool_matrix must be a bool tensor.")
    bias, is_decided = None, allowed.new_zeros(())
    for name, other in others:
        other = sent(other, allowed.device)
        plain = _lined_up(from_bools("additive_matrix", allowed), other, name)
        # Even a bias of 0 needs its gradient.
        is_changed = (other != plain).any() | (other.requires_grad and torch.is_grad_enabled())
        if can_read(is_changed) and not is_changed:
            continue
        if built is not None and built.shape == allowed.shape:
            closed = _lined_up(sent(built.matrix(), allowed.device) & ~allowed, other, name)
            reopened = (closed & (other > _NO_WEIGHT)).any()
            require(~reopened, f"its bool_matrix blocks what its {name} allows.", MatrixError)
        bias = plain if bias is None else _lined_up(bias, other, name)
        agree = ((bias - other).abs() <= 1e-4 * (1 + other.abs().clamp(max=1e30))) | (
            bias.maximum(other) < _NO_WEIGHT
        )
        problem = f"its {name} and another of its matrices were both changed, and disagree."
        require(agree.all() | ~(is_changed & is_decided), problem, MatrixError)
        bias, is_decided = other.where(is_changed, bias), is_decided | is_changed
    if bias is None:
        return of_matrix(allowed.clone())
    found = of_matrix(bias != -torch.inf, bias)
    return Reading(*found[:-1]) if can_read(bias) and found.has_no_bias() else found


def _lined_up(matrix: Tensor, other: Tensor, name: str) -> Tensor:
    """(N, L, S) as (N, 1, L, S), if `other` has an axis of heads. The two must broadcast."""
    matrix = matrix[:, None] if matrix.dim() == 3 and other.dim() == 4 else matrix
    for i in range(-min(matrix.dim(), other.dim()), 0):
        if matrix.shape[i] != other.shape[i] and matrix.shape[i] != 1 and other.shape[i] != 1:
            raise MatrixError(
                f"its {name} is {tuple(other.shape)}, but its shape {tuple(matrix.shape)}."
            )
    return matrix
