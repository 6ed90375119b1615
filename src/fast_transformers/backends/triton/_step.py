# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The scan over a single token: one pass over the state, with no matrix product."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..calls import NORM_EPSILON, Scan
from . import _launch
from ._configs import UNTUNED
from ._launch import program, split, tile_for, tiles
from ._rows import Rows, load, load_vector, rows, span, store, store_vector
from ._scan_kernels import finish

_NORM_EPSILON = tl.constexpr(NORM_EPSILON)


@triton.jit
def _features(x, at, head, E: tl.constexpr, UNIT: tl.constexpr):
    """A token's φ(x) as a column, (E, 1)."""
    row = load(x, at, head, tl.arange(0, E))
    if UNIT:
        row *= tl.rsqrt(tl.sum(row * row, 1) + _NORM_EPSILON)[:, None]
    return tl.trans(row)


@triton.jit
def _step(
    q, k, v, decay, beta, memory, key_sum, output, new_memory, new_key_sum, denominators, scale,
    eps, UNIT: tl.constexpr, E: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    """One program per sample, key head and tile of D columns."""
    rest, column_tile = split(program(), (v.width + D - 1) // D)
    sample, key_head = split(rest, k.heads)
    at, here = span(sample, 0, 1, 1), span(sample, 0, k.width, E)
    columns = column_tile * D + tl.arange(0, D)
    state, sums = tl.full((E, D), 0, tl.float32), tl.full((E, 1), 0, tl.float32)
    if memory is not None:
        state = load(memory, here, key_head, columns)
    if key_sum is not None:
        sums = load_vector(key_sum, here, key_head)[:, None]
    if decay is not None:
        channels = tl.arange(0, 1 if decay.width == 1 else E)
        factor = tl.trans(tl.exp(load(decay, at, key_head, channels)))
        state, sums = state * factor, sums * factor

    key, value = _features(k, at, key_head, E, UNIT), load(v, at, key_head, columns)
    if beta is None:
        sums += key
    else:
        value = load_vector(beta, at, key_head)[:, None] * (value - tl.sum(key * state, 0)[None, :])
    state += key * value
    if new_memory is not None:
        store(new_memory, here, key_head, columns, state)
        if column_tile == 0:
            store_vector(new_key_sum, here, key_head, tl.sum(sums, 1))

    group = q.heads // k.heads
    for member in range(group):
        head = key_head * group + member
        query = _features(q, at, head, E, UNIT)
        y, total = tl.sum(query * state, 0)[None, :], tl.sum(query * sums, 0)
        finish(y, total, output, denominators, at, head, columns, column_tile, scale, eps)


def step(call: Scan) -> Sequence[Tensor]:
    output, memory, key_sum, denominators = results = call.empty_results()
    batch, _, key_heads, value_width = call.v.shape
    elu, tile = call.feature == "elu", tile_for(value_width, 32)

    def tokens(x: Tensor | None) -> Rows | None:
        return None if x is None else rows(x, real=call.key_mask)

    def state(x: Tensor | None) -> Rows | None:
        return None if x is None else rows(x.transpose(1, 2))

    _launch.launch(
        _step,
        output.device,
        lambda _: batch * key_heads * tiles(value_width, tile),
        UNTUNED,
        q=rows(call.q, elu=elu),
        k=rows(call.k, real=call.key_mask, elu=elu),
        v=tokens(call.v),
        decay=tokens(call.log_decay),
        beta=tokens(call.beta),
        memory=state(call.memory),
        key_sum=state(call.key_sum),
        output=rows(output),
        new_memory=state(memory if call.return_state else None),
        new_key_sum=state(key_sum if call.return_state else None),
        denominators=rows(denominators) if call.normalize else None,
        scale=call.scale,
        eps=call.eps,
        UNIT=call.feature == "unit",
        E=tile_for(call.k.shape[3]),
        D=tile,
    )
    return results
