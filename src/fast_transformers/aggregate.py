"""From positions to groups and back, differentiably.

G (N,H,L) holds each position's group, and F (N,H,C) a factor per group. A position whose group is
outside 0..C−1 is skipped.
"""

from torch import Tensor

from .functional.groups import group_sizes, group_sums, spread
from .functional.layout import Layout


def _used_factors(F: Tensor, G: Tensor) -> Tensor:
    """(N,H,C,1). Factors are often 1 / count, so that of an empty group may be infinite."""
    return F.where(group_sizes(G, F.shape[2]) > 0, 0)[..., None]


def _fold(G: Tensor) -> Tensor:
    """Heads as samples with one head each, for which (N,H,L) and (N,L,H) are the same layout."""
    return G.flatten(0, 1).unsqueeze(1)


def aggregate(X: Tensor, G: Tensor, F: Tensor, Y: Tensor | None = None) -> Tensor:
    """(N,H,C,E): F_g times the sum of group g's rows of X (N,H,L,E). Overwrites Y, if given."""
    sizes = Layout().floats("NHLE", X=X).integers("NHL", G=G).floats("NHC", F=F).floats("NHCE", Y=Y)
    sums = group_sums(X.flatten(0, 1).unsqueeze(2), _fold(G), sizes["C"])
    result = sums.reshape(*F.shape, sizes["E"]) * _used_factors(F, G)
    return result.to(X.dtype) if Y is None else Y.copy_(result)


def broadcast(Y: Tensor, G: Tensor, F: Tensor, X: Tensor | None = None) -> Tensor:
    """(N,H,L,E): F_g·Y_g for a position in group g, with Y (N,H,C,E).

    Writes into X, if given. Skipped rows keep what X held, and are zero without one.
    """
    sizes = Layout().floats("NHCE", Y=Y).integers("NHL", G=G).floats("NHC", F=F).floats("NHLE", X=X)
    scaled = (Y * _used_factors(F, G)).to(Y.dtype)
    result = spread(_fold(scaled), _fold(G)).view(*G.shape, sizes["E"])
    if X is None:
        return result
    skipped = (G < 0) | (sizes["C"] <= G)
    return X.copy_(X.where(skipped[..., None], result))


def clustered_aggregate(
    X: Tensor, G: Tensor, F: Tensor, lengths: Tensor, Y: Tensor | None = None
) -> Tensor:
    """`aggregate`. The groups already mark the padding, so lengths is not read."""
    return aggregate(X, G, F, Y)


def clustered_broadcast(
    Y: Tensor, groups: Tensor, counts: Tensor, factors: Tensor, X: Tensor | None = None
) -> Tensor:
    """`broadcast`; counts is not read."""
    return broadcast(Y, groups, factors, X)
