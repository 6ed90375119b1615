# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""What the scan works out for each chunk alone, and so for all chunks at once.

That leaves little but loads and products to `walk`, which must take the chunks in turn.
"""

import triton
import triton.language as tl

from ._chunks import find_chunk
from ._decay import across, between, grid, halves, load_gate, sum_over, to_edge
from ._launch import program, split
from ._products import dot
from ._rows import load, load_vector, operand, span, store


@triton.jit
def fade(
    x, decay, inward, outward, fades, sequences, key_heads,
    E: tl.constexpr, SIZE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Stores x decayed from the start of its chunk (`inward`) and to its end (`outward`).

    `fades` gets the decay across each chunk, as a state of one column. Any of the three may be
    None. One program per chunk, head and tile of E channels.
    """
    rest, tile = split(program(), (x.width + E - 1) // E)
    chunk, head = split(rest, x.heads)
    at, channels = find_chunk(sequences, chunk, SIZE)[2], tile * E + tl.arange(0, E)
    features = load(x, at, head, channels)
    gate = load_gate(decay, at, head // (x.heads // key_heads), channels)
    if inward is not None:
        store(inward, at, head, channels, features * to_edge(gate, False, PRECISION))
    if outward is not None:
        store(outward, at, head, channels, features * to_edge(gate, True, PRECISION))
    if fades is not None:
        here = span(chunk, tile * E, x.width, E)
        store(fades, here, head, tl.arange(0, 1), across(gate)[:, None])


@triton.jit
def weigh(
    q, k, decay, weights, sequences,
    LEVELS: tl.constexpr, E: tl.constexpr, SIZE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """q_i·k_j within a chunk, decayed from j to i; 0 for j > i. One program per chunk and head."""
    chunk, head = split(program(), q.heads)
    key_head = head // (q.heads // k.heads)
    at = find_chunk(sequences, chunk, SIZE)[2]
    i, j = grid(SIZE)
    total = tl.full((SIZE, SIZE), 0, tl.float32)
    for channel in range(0, k.width, E):
        channels = channel + tl.arange(0, E)
        query, key = operand(q, at, head, channels), operand(k, at, key_head, channels)
        products = dot(query, tl.trans(key), PRECISION)
        if decay is not None and decay.width > 1:  # Only those with j = i are right so far.
            gate = load_gate(decay, at, key_head, channels)
            for level in range(LEVELS):
                pairs, to_middle = halves(level, SIZE)
                factor = tl.exp(sum_over(to_middle, gate, gate, PRECISION))
                decayed = dot(query * factor, tl.trans(key * factor), PRECISION)
                products = tl.where(pairs, decayed, products)
        total += products
    if decay is not None and decay.width == 1:
        total *= between(load_gate(decay, at, key_head, None))
    store(weights, at, head, tl.arange(0, SIZE), tl.where(i >= j, total, 0.0))


@triton.jit
def couple(
    weights, beta, couplings, sequences,
    LEVELS: tl.constexpr, SIZE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """How the delta rule's residuals act on one another. One program per chunk and key head.

    With A the weights of each key for the earlier ones, and r what the residuals would be if each
    token came first, they are (I + A β)⁻¹ r = r − C β r. This stores C = (I + A β)⁻¹ A.
    """
    chunk, head = split(program(), weights.heads)
    at, tokens = find_chunk(sequences, chunk, SIZE)[2], tl.arange(0, SIZE)
    i, j = grid(SIZE)
    system = load(weights, at, head, tokens) * load_vector(beta, at, head)[None, :]
    FINE: tl.constexpr = "ieee" if PRECISION == "ieee" else "tf32"
    inverse = tl.where(i == j, 1.0, tl.where(halves(0, SIZE)[0], -system, 0.0))
    for level in range(1, LEVELS):  # From the inverses of two halves to that of their block.
        corners = tl.where(halves(level, SIZE)[0], system, 0.0)
        inverse -= dot(dot(inverse, corners, FINE), inverse, FINE)
    earlier = tl.where(i > j, load(weights, at, head, tokens), 0.0)
    store(couplings, at, head, tokens, dot(inverse, earlier, FINE))
