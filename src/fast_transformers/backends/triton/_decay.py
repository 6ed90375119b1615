# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Decay within a chunk. A gate is a tile of log-decays: (chunk, 1), or (chunk, channels).

Every factor is the exponential of a fresh sum of log-decays. None is a quotient of two running
products, so that strong decay can neither overflow nor swallow the digits of weak decay.
"""

import triton
import triton.language as tl

from ._products import dot
from ._rows import load, load_vector

# Its exponential is 0 too, and unlike −inf it can be multiplied by 0.
_FLOOR = tl.constexpr(-200.0)


@triton.jit
def grid(SIZE: tl.constexpr):
    """The row and column numbers of a square tile."""
    return tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]


@triton.jit
def load_gate(decay, at, head, channels):
    if decay.width == 1:
        gate = load_vector(decay, at, head)[:, None]
    else:
        gate = load(decay, at, head, channels)
    return tl.where(gate < _FLOOR, _FLOOR, gate)


@triton.jit
def sum_over(chosen, x, gate, PRECISION: tl.constexpr):
    """Row t is the sum of the rows u of x with chosen[t, u], in the shape of the gate."""
    if gate.shape[1] == 1:
        total = tl.sum(tl.where(chosen, tl.sum(x, 1)[None, :], 0.0), 1)[:, None]
    else:
        total = dot(tl.where(chosen, 1.0, 0.0), x, PRECISION)
    return total


@triton.jit
def to_edge(gate, END: tl.constexpr, PRECISION: tl.constexpr):
    """The decay between each token and the start of its chunk, or the END."""
    t, u = grid(gate.shape[0])
    return tl.exp(sum_over(u > t if END else u <= t, gate, gate, PRECISION))


@triton.jit
def across(gate):
    """The decay over the whole chunk: (1,) or (channels,)."""
    return tl.exp(tl.sum(gate, 0))


@triton.jit
def between(gate):
    """The decay from token j to token i ≥ j, for a gate per head."""
    i, j = grid(gate.shape[0])
    return tl.exp(tl.cumsum(tl.where(i > j, gate, 0.0), 0))


@triton.jit
def halves(level, SIZE: tl.constexpr):
    """Cuts a chunk into blocks that have two halves of 2**level tokens.

    Gives the pairs (i, j) with i in the later half of a block and j in the earlier, and for each
    token those whose decay lies between it and the middle of its block. Any i > j is a pair at
    just one level, where the decay between the two splits into a factor on either side:

        level 0     level 1
        . . . .     . . . .
        1 . . .     . . . .
        . . . .     1 1 . .
        . . 1 .     1 1 . .
    """
    i, j = grid(SIZE)
    apart = (i ^ j) >> level
    later = ((i >> level) & 1) == 1
    return (apart == 1) & later, (apart == 0) & (later == (j <= i))
