"""Linear attention and the delta rule as one chunked scan.

Within a chunk, queries meet keys as in softmax attention; between chunks they meet through the
state. The key sum rides along as the state's response to one more value, which is always 1.
A GPU takes all chunks in one pass, and a CPU as many as fit its cache.

Tensors here are (chunks, N, G, R, chunk length, width), and states (N, G, 1, E, D). R is the number
of query heads per key head for queries, and 1 for the rest.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._support import devices
from ..._support.autocast import without_autocast
from ..._support.torch_internals.tracing import exporting_onnx
from ..calls import NORM_EPSILON, Scan, accumulation_dtype
from ._autograd import differentiate
from ._carry import Carried, Restarts, Writes, carry
from ._chunk_keys import chunk_keys
from ._packing import PER_TOKEN, Packing

_CHUNK = 64
_CPU_ELEMENTS = 1 << 19  # Of the queries in one pass.
_FIXED_LENGTH_ONLY = (
    "Attention with gates exports to ONNX at a fixed length, or as a recurrent step."
)


def _features(x: Tensor, feature: str) -> Tensor:
    if feature == "elu":  # exp(x) itself, since elu(x) + 1 cancels for very negative x
        positive = x.relu()  # A clamp has no gradient at 0 from torch 2.14 on.
        return (x - positive).exp() + positive
    if feature == "unit":
        return x * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()
    return x


def _solve(system: Tensor, sides: Tensor) -> Tensor:
    """u such that u_i + Σ_{j<i} system_ij u_j = sides_i."""
    if not exporting_onnx():
        # Transposed, the rows lie in memory as the solver wants its columns.
        solved: Tensor = torch.linalg.solve_triangular(
            system.mT, sides.mT, upper=True, left=False, unitriangular=True
        )
        return solved.mT
    below = system.tril(-1)  # ONNX has no solver, so substitute column by column.
    for j in range(system.shape[-1] - 1):
        sides = sides - below[..., j, None] * sides[..., j, None, :]
    return sides


def _has_free_length(call: Scan) -> bool:
    return isinstance(call.q.shape[1], torch.SymInt) and exporting_onnx()


def _has_key_sum(call: Scan) -> bool:
    return call.beta is None and (call.normalize or call.return_state)


def _chunk_size(call: Scan) -> int | None:
    """None if queries and keys are one chunk each, whatever their lengths."""
    if call.cu_seqlens is None and not call.causal:
        return None
    if _has_free_length(call):
        if call.log_decay is not None or call.beta is not None:
            # torch.onnx swallows the error, tries another tracer and reports that one's failure.
            warnings.warn(_FIXED_LENGTH_ONLY, stacklevel=1)
            raise NotImplementedError(_FIXED_LENGTH_ONLY)
        return _CHUNK
    # No more than the mean length, so that padding sequences to whole chunks stays linear in L.
    count = 1 if call.cu_seqlens is None else call.cu_seqlens.shape[0] - 1
    size = max(1, min(_CHUNK, -(-call.q.shape[1] // count)))
    per_channel = call.log_decay is not None and call.log_decay.shape[3] != 1
    return 1 << (int(size) - 1).bit_length() if per_channel else size


def _passes(call: Scan, size: int | None) -> Iterator[tuple[slice, Scan]]:
    """The chunks that are in flight together, and the call cut down to their tokens."""
    if size is None or not call.causal or devices.in_bulk(call.q) or exporting_onnx():
        yield slice(None), call
        return
    batch, _, heads, width = call.q.shape
    count = max(1, _CPU_ELEMENTS // max(1, batch * heads * size * max(size, width)))
    tensors = {name: x for name in PER_TOKEN if (x := getattr(call, name)) is not None}
    pieces = zip(*(x.split(count * size, 1) for x in tensors.values()), strict=True)
    for index, piece in enumerate(pieces):
        fields: dict[str, Any] = dict(zip(tensors, piece, strict=True))
        yield slice(index * count, (index + 1) * count), call._replace(**fields)


def _chunked(call: Scan, size: int | None) -> tuple[Tensor, Tensor, Tensor, Any, Any]:
    """φ(q), φ(k), v, log_decay and beta: wide, in chunks, and with zeros for padding."""
    key_heads, wide = call.k.shape[2], accumulation_dtype(call.q.dtype)

    def chunks(x: Tensor, heads: int = key_heads) -> Tensor:
        batch, length, _, width = x.shape
        count, rows = 1, length
        if size is not None:
            free = _has_free_length(call)  # A single chunk would be frozen into the graph.
            count, rows = length // size + 2 if free else max(1, -(-length // size)), size
            if free or count * size != length:
                x = pad(x, (0, 0, 0, 0, 0, count * size - length))
        x = x.reshape(batch, count, rows, heads, x.shape[2] // heads, width)
        x = x.permute(1, 0, 3, 4, 2, 5)
        return x.contiguous() if call.causal else x  # Once, rather than in each product.

    real = None if call.key_mask is None else chunks(call.key_mask[:, :, None, None], 1)

    def masked(x: Tensor) -> Tensor:
        return x if real is None else torch.where(real, x, 0)

    def tokens(x: Tensor) -> Tensor:
        return masked(chunks(x).to(wide))

    q = _features(chunks(call.q).to(wide), call.feature)
    k = _features(tokens(call.k), call.feature)  # Masked first, or NaN would reach its gradient.
    v = tokens(call.v)  # Padding has features, but writes nothing: all its values are 0.
    log_decay = None if call.log_decay is None else tokens(call.log_decay)
    beta = None if call.beta is None else tokens(call.beta[..., None])
    return q if call.scale == 1 else q * call.scale, k, v, log_decay, beta


def _causal(
    call: Scan, size: int | None, state: Tensor, restarts: Restarts | None
) -> tuple[Tensor, Carried]:
    """The outputs of each chunk, and the states."""
    q, k, v, log_decay, beta = _chunked(call, size)
    keys, erased = chunk_keys(k, log_decay), None
    if beta is not None:
        # u_i = beta_i (v_i − k_i·S − Σ_{j<i} (k_i·k_j) u_j) is a triangular system.
        system, recalling = keys.meet(k)
        solved = _solve(beta * system, beta * torch.cat([v, recalling], -1))
        v, erased = solved.split([v.shape[-1], k.shape[-1]], -1)
    carried = carry(Writes(keys.at_end, v, erased, keys.across), state, restarts)
    weights, q = keys.meet(q)
    return weights @ carried.written + q @ carried.before, carried


def _global(
    call: Scan, size: int | None, state: Tensor, restarts: Restarts | None, packing: Packing | None
) -> tuple[Tensor, Carried]:
    """Like `_causal`, but every query reads the last state of its sequence."""
    q, k, v, _, _ = _chunked(call, size)
    carried = carry(Writes(k, v), state, restarts)
    last = carried.all_after()
    if packing is not None:
        last = last.index_select(0, packing.last_chunks[packing.owners])
    return q @ last, carried


def _given_state(call: Scan, columns: int) -> Tensor | None:
    """(B, G, 1, E, columns): the memory, with the key sum beside it if that is carried."""
    value_width = call.v.shape[3]
    state = None if call.memory is None else pad(call.memory, (0, columns - value_width))
    if call.key_sum is not None and columns > value_width:
        key_sum = pad(call.key_sum[..., None], (value_width, 0))
        state = key_sum if state is None else state + key_sum
    return state if state is None else state.unsqueeze(2)


def _normalised(call: Scan, y: Tensor) -> list[Tensor]:
    """The output, then the denominators if they divide it: (N, chunks, chunk length, G, R, ·)."""
    if _has_key_sum(call):
        y, total = y.split([y.shape[-1] - 1, 1], -1)
    denominators = []
    if call.normalize:
        total = total + call.eps
        y = y / torch.where(total == 0, 1, total)  # With eps = 0, a query without keys gives 0/0.
        denominators.append(total.detach())
    return [x.permute(1, 0, 4, 2, 3, 5) for x in (y.to(call.q.dtype), *denominators)]


def _scan(call: Scan) -> tuple[Tensor, ...]:
    batch, length, heads, width = call.q.shape
    key_heads, value_width = call.v.shape[2:]
    size, columns = _chunk_size(call), value_width + _has_key_sum(call)
    wide = accumulation_dtype(call.q.dtype)
    state, packing = _given_state(call, columns), None
    if _has_key_sum(call):
        call = call._replace(v=pad(call.v, (0, 1), value=1.0))
    if call.cu_seqlens is not None and size is not None:
        packing = Packing(call.cu_seqlens, length, size)
        call = packing.spaced(call)
        flags = packing.begins.view(-1, 1, 1, 1, 1, 1)
        initial = None if state is None else packing.at_first_chunks(state).unsqueeze(1)
    if state is None or packing is not None:
        state = call.q.new_zeros(batch, key_heads, 1, width, columns, dtype=wide)

    pieces, states = [], []
    for chunks, part in _passes(call, size):
        restarts = None
        if packing is not None:
            restarts = Restarts(flags[chunks], None if initial is None else initial[chunks])
        if call.causal:
            y, carried = _causal(part, size, state, restarts)
        else:
            y, carried = _global(part, size, state, restarts, packing)
        state = carried.after[-1]
        pieces.append(_normalised(call, y))
        if packing is not None and call.return_state:
            states.append(carried.all_after()[:, 0])

    def joined(parts: Sequence[Tensor]) -> Tensor:
        x = torch.cat(list(parts), 1).flatten(3, 4).flatten(1, 2)
        if packing is not None:
            return x.index_select(1, packing.slots)
        # No view, which autograd would not let the caller change in place.
        return x.narrow(1, 0, length).clone(memory_format=torch.contiguous_format)

    output, *denominators = map(joined, zip(*pieces, strict=True))
    if packing is not None and call.return_state:
        state = torch.cat(states).index_select(0, packing.last_chunks)
    state = state[:, :, 0] if call.return_state else state[:0, :, 0]
    key_sum = state[..., -1] if _has_key_sum(call) else state.new_zeros(state.shape[:3])
    return (
        output,
        state[..., :value_width].clone(memory_format=torch.contiguous_format),
        key_sum.clone(memory_format=torch.contiguous_format),
        denominators[0][..., 0] if denominators else state.new_zeros(0, length, heads),
    )


def scan(call: Scan) -> tuple[Tensor, ...]:
    with without_autocast(call.q):
        return _scan(call)


def scan_backward(
    call: Scan,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    return differentiate(scan, call, gradients, needed)
