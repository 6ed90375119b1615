"""Locality-sensitive hashes: one bit for each hyperplane."""

from torch import Tensor

from .functional.layout import Layout
from .functional.selection import hash_bits


def compute_hashes(X: Tensor, A: Tensor, H: Tensor | None = None) -> Tensor:
    """Int64 (n,) whose bit b is x·A[b,:E] > A[b,E], for X (n,E) and A (bits,E+1).

    Writes into H, if given.
    """
    sizes = Layout().floats("nE", X=X).floats("bW", A=A).integers("n", H=H)
    if sizes["W"] != sizes["E"] + 1 or not 1 <= sizes["b"] <= 64:
        raise ValueError(
            f"A must have 1 to 64 rows of {sizes['E'] + 1} entries (the width of X, then a "
            f"threshold), got shape {tuple(A.shape)}."
        )
    if H is not None and H.element_size() != 8:
        raise ValueError(f"H must be int64 to hold the hashes, got {H.dtype}.")
    hashes = hash_bits(X.detach(), A.detach())
    return hashes if H is None else H.copy_(hashes)
