"""Linear attention and the delta rule as one chunked scan.

Within a chunk, queries meet keys as in softmax attention; between chunks they meet through the
state. The key sum rides along as the state's response to one more value, which is always 1.
Tensors here are (N, G, [R,] chunks, chunk length, width), with R queries per key head.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._autocast import without_autocast
from ..._tracing import exporting_onnx
from ..calls import NORM_EPSILON, Scan, accumulation_dtype, sequences
from ._autograd import differentiate

_CHUNK = 64
_GATED_CHUNK = 16  # A gate per channel makes a chunk × chunk × E tensor.
_FIXED_LENGTH_ONLY = (
    "Attention with gates exports to ONNX at a fixed length, or as a recurrent step."
)


def _features(x: Tensor, feature: str) -> Tensor:
    if feature == "elu":  # exp(x) itself, since elu(x) + 1 cancels for very negative x
        return torch.where(x > 0, x + 1, x.clamp(max=0).exp())
    if feature == "unit":
        return x * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()
    return x


class _Decay(NamedTuple):
    """Products of decays within each chunk. The last axis is 1, or E for a gate per channel."""

    between: Tensor  # (..., i, j, ·): from after token j to after token i; 0 if j > i
    from_start: Tensor  # (..., i, ·)
    to_end: Tensor  # (..., j, ·)
    across: Tensor  # (..., ·, 1)

    @classmethod
    def of(cls, log_decay: Tensor) -> "_Decay":
        positions = torch.arange(log_decay.shape[-2], device=log_decay.device)
        lag = (positions[:, None] - positions)[..., None]
        # Summed afresh from each j: a difference of running sums loses digits to strong decay.
        between = torch.where(lag > 0, log_decay.unsqueeze(-2), 0).cumsum(-3).exp() * (lag >= 0)
        from_start = log_decay.cumsum(-2).exp()
        return cls(between, from_start, between[..., -1, :, :], from_start[..., -1, :, None])


def _affinities(q: Tensor, k: Tensor, decay: _Decay | None) -> Tensor:
    """q_i·k_j, decayed from j to i, for j ≤ i in each chunk. q has the axis R."""
    k = k.unsqueeze(2)
    if decay is None:
        return (q @ k.mT).tril()
    between = decay.between.unsqueeze(2)
    if between.shape[-1] == 1:
        return ((q @ k.mT) * between[..., 0]).tril()
    return ((between * k.unsqueeze(-3)) @ q.unsqueeze(-1))[..., 0].tril()


def _solve(system: Tensor, sides: Tensor) -> Tensor:
    """u such that u_i + Σ_{j<i} system_ij u_j = sides_i."""
    if not exporting_onnx():
        solved: Tensor = torch.linalg.solve_triangular(
            system, sides, upper=False, unitriangular=True
        )
        return solved
    below = system.tril(-1)  # ONNX has no solver, so substitute column by column.
    for j in range(system.shape[-1] - 1):
        sides = sides - below[..., j, None] * sides[..., j, None, :]
    return sides


def _carry(
    k: Tensor, v: Tensor, beta: Tensor | None, decay: _Decay | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The state before each chunk and after the last, and the values that were written to it."""
    if beta is None and decay is None:
        return torch.cat([state.unsqueeze(2), k.mT @ v], 2).cumsum(2), v
    written = list(v.unbind(2))
    erased = None
    if beta is not None:
        # u_i = beta_i (v_i − k_i·state − Σ_{j<i} (k_i·k_j) u_j) is a triangular system.
        system = beta * _affinities(k.unsqueeze(2), k, decay)[:, :, 0]
        sides = beta * torch.cat([v, k if decay is None else k * decay.from_start], -1)
        fresh, recalled = _solve(system, sides).split([v.shape[-1], k.shape[-1]], -1)
        written, erased = list(fresh.unbind(2)), recalled.unbind(2)
    across = None if decay is None else decay.across.unbind(2)
    states = [state]
    for index, keys in enumerate((k if decay is None else k * decay.to_end).unbind(2)):
        if erased is not None:
            written[index] = written[index] - erased[index] @ state
        state = (state if across is None else across[index] * state) + keys.mT @ written[index]
        states.append(state)
    return torch.stack(states, 2), torch.stack(written, 2)


def _causal(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor | None, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    length = k.shape[2]
    size = _GATED_CHUNK if log_decay is not None and log_decay.shape[-1] > 1 else _CHUNK
    if isinstance(length, torch.SymInt) and exporting_onnx():
        if log_decay is not None or beta is not None:
            # torch.onnx swallows the error, tries another tracer and reports that one's failure.
            warnings.warn(_FIXED_LENGTH_ONLY, stacklevel=1)
            raise NotImplementedError(_FIXED_LENGTH_ONLY)
        count = length // size + 2  # A single chunk would be frozen into the graph.
    else:
        size = max(1, min(size, length))
        count = max(1, -(-length // size))

    def chunks(x: Tensor) -> Tensor:
        return torch.unflatten(pad(x, (0, 0, 0, count * size - length)), -2, (count, size))

    q, k = chunks(q), chunks(k)
    decay = None if log_decay is None else _Decay.of(chunks(log_decay))
    states, written = _carry(k, chunks(v), None if beta is None else chunks(beta), decay, state)
    carried = q if decay is None else q * decay.from_start.unsqueeze(2)
    y = _affinities(q, k, decay) @ written.unsqueeze(2) + carried @ states[:, :, None, :-1]
    return y.flatten(3, 4).narrow(3, 0, length), states[:, :, -1]


def _scan(call: Scan) -> tuple[Tensor, ...]:
    wide = accumulation_dtype(call.q.dtype)
    batch, length, heads, width = call.q.shape
    key_heads, value_width = call.v.shape[2:]

    def real(x: Tensor) -> Tensor:
        return x if call.key_mask is None else torch.where(call.key_mask[:, :, None, None], x, 0)

    def heads_first(x: Tensor) -> Tensor:
        return real(x.to(wide)).transpose(1, 2)

    q = _features(call.q.to(wide), call.feature).transpose(1, 2) * call.scale
    q = q.unflatten(1, (key_heads, heads // key_heads))
    # Masked before φ too, or a NaN in the padding would reach the gradient.
    k = heads_first(_features(real(call.k.to(wide)), call.feature))
    v = pad(heads_first(call.v), (0, 1), value=1.0 if call.beta is None else 0.0)
    log_decay = None if call.log_decay is None else heads_first(call.log_decay)
    beta = None if call.beta is None else heads_first(call.beta[..., None])

    packed = call.cu_seqlens is not None
    count = batch if call.cu_seqlens is None else call.cu_seqlens.shape[0] - 1
    state = k.new_zeros(count, key_heads, width, value_width + 1)
    if call.memory is not None:
        state = state + pad(call.memory, (0, 1))
    if call.key_sum is not None:
        state = state + pad(call.key_sum[..., None], (value_width, 0))

    def attend(span: slice, state: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys, values = q[..., span, :], k[..., span, :], v[..., span, :]
        if not call.causal:
            state = state + keys.mT @ values
            return queries @ state.unsqueeze(2), state
        gates = (x if x is None else x[..., span, :] for x in (log_decay, beta))
        return _causal(queries, keys, values, next(gates), next(gates), state)

    if packed:
        spans = enumerate(sequences(call.cu_seqlens, length))
        pieces = [attend(slice(*span), state[index, None]) for index, span in spans]
        y, state = torch.cat([y for y, _ in pieces], 3), torch.cat([end for _, end in pieces])
    else:
        y, state = attend(slice(None), state)

    y = y.flatten(1, 2).transpose(1, 2)
    output, denominator = y[..., :-1], y[..., -1] + call.eps
    if call.normalize:  # With eps = 0, a query without keys would give 0/0.
        output = output / torch.where(denominator == 0, 1, denominator)[..., None]
    state = state if call.return_state else state[:0]
    denominator = denominator.detach() if call.normalize else denominator.detach()[:0]
    results = output.to(call.q.dtype), state[..., :-1], state[..., -1], denominator
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in results)


def scan(call: Scan) -> tuple[Tensor, ...]:
    with without_autocast(call.q):
        return _scan(call)


@torch.no_grad()  # An operator differentiates once, whatever mode it is called in.
def scan_backward(
    call: Scan,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    return differentiate(scan, call, gradients, needed)
