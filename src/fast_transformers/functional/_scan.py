"""Linear attention and the delta rule: attention through a state of fixed size."""

from typing import Literal, overload

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import _operators
from ..backends import calls
from . import _checks

LinearState = tuple[Tensor, Tensor]


def _checked_log_decay(log_decay: Tensor | None, k: Tensor, per_channel: bool) -> Tensor | None:
    """(N,L,G,1) or (N,L,G,E)."""
    if log_decay is None:
        return None
    _checks.check_tensor("log_decay", log_decay, _checks.FLOATS, k)
    if per_channel and log_decay.dim() == 4:
        _checks.check_shape("log_decay", log_decay, "(N, L, G, E)", tuple(k.shape))
        return log_decay
    _checks.check_shape("log_decay", log_decay, "(N, L, G)", tuple(k.shape[:3]))
    return log_decay.unsqueeze(3)


def _checked_state(
    state: Tensor, k: Tensor, cu_seqlens: Tensor | None, legend: str, *value_width: int
) -> Tensor:
    _checks.check_tensor("state", state, _checks.FLOATS, k)
    batch, _, key_heads, width = k.shape
    rows = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if cu_seqlens is not None:
        legend = legend.replace("N", "sequences in cu_seqlens")
    _checks.check_shape("state", state, legend, (rows, key_heads, width, *value_width))
    wide = _checks.accumulation_dtype(k.dtype)
    return state if state.dtype == wide else state.to(wide)


def _check_one_key_per_query(q: Tensor, k: Tensor, purpose: str) -> None:
    if q.shape[1] != k.shape[1]:
        raise ValueError(
            f"q has length {q.shape[1]} and k has length {k.shape[1]}, but {purpose} needs one "
            "key per query. Pass earlier tokens through `state`."
        )


def _aligned(
    length: int, k: Tensor, v: Tensor, key_mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Keys, values and their mask, cut or padded at the end to `length` positions."""
    if key_mask is None:
        key_mask = k.new_ones(k.shape[:2], dtype=torch.bool)
    extra = length - k.shape[1]
    widths = (0, 0, 0, 0, 0, extra)
    return pad(k, widths), pad(v, widths), pad(key_mask, (0, extra))


@overload
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    feature_map: str | None = ...,
    normalize: bool = ...,
    eps: float = ...,
    log_decay: Tensor | None = ...,
    key_mask: Tensor | None = ...,
    cu_seqlens: Tensor | None = ...,
    state: LinearState | list[Tensor] | None = ...,
    return_state: Literal[False] = ...,
) -> Tensor: ...
@overload
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    feature_map: str | None = ...,
    normalize: bool = ...,
    eps: float = ...,
    log_decay: Tensor | None = ...,
    key_mask: Tensor | None = ...,
    cu_seqlens: Tensor | None = ...,
    state: LinearState | list[Tensor] | None = ...,
    return_state: Literal[True],
) -> tuple[Tensor, LinearState]: ...
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    feature_map: str | None = "elu",
    normalize: bool = True,
    eps: float = 1e-6,
    log_decay: Tensor | None = None,
    key_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state: LinearState | list[Tensor] | None = None,
    return_state: bool = False,
) -> Tensor | tuple[Tensor, LinearState]:
    """Attention with the weights φ(q_i)·φ(k_j), in time linear in the length.

    With a = exp(log_decay):

        S_t = a_t S_{t−1} + φ(k_t) v_tᵀ
        z_t = a_t z_{t−1} + φ(k_t)
        y_t = φ(q_t)ᵀ S_t / (φ(q_t)·z_t + eps)

    Args:
        q: (N,L,H,E).
        k: (N,S,G,E).
        v: (N,S,G,D).
        causal: If False, every query reads the state after the last key. If True and L ≠ S,
            queries and keys are aligned at the start.
        feature_map: "elu" for φ(x) = elu(x) + 1, or None if q and k are features already.
        normalize: Whether to divide by the denominator.
        eps: Added to the denominator.
        log_decay: At most 0; needs `causal`. (N,L,G), or (N,L,G,E) for a gate per channel.
        key_mask: Bool (N,S), True for a real key. A padded token leaves the state as it was.
        cu_seqlens: Int boundaries [0, ..., L] of sequences packed along L, with N = 1. States
            then have one row per sequence.
        state: (S (N,G,E,D), z (N,G,E)) to start from. It is not modified.
        return_state: Also return the final state, in float32 (float64 for float64 input).

    Returns:
        y (N,L,H,D), contiguous; or (y, state).
    """
    q, k, v = _checks.checked_qkv(q, k, v)
    key_mask = _checks.checked_key_mask(key_mask, k)
    cu_seqlens = _checks.checked_cu_seqlens(cu_seqlens, q, k)
    if feature_map not in ("elu", None):
        raise ValueError(
            f'feature_map is {feature_map!r}, but must be "elu" or None. '
            "Apply any other map to q and k first, and pass None."
        )
    if log_decay is not None and not causal:
        raise ValueError("log_decay needs causal=True: decay follows the order of the tokens.")
    if causal and q.shape[1] != k.shape[1]:
        if log_decay is not None or return_state:
            _check_one_key_per_query(q, k, "log_decay or return_state")
        k, v, key_mask = _aligned(q.shape[1], k, v, key_mask)
    memory = key_sum = None
    if state is not None:
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise TypeError("state must be the pair (S, z) that return_state=True gives.")
        memory = _checked_state(state[0], k, cu_seqlens, "S (N, G, E, D)", v.shape[3])
        key_sum = _checked_state(state[1], k, cu_seqlens, "z (N, G, E)")
    call = calls.Scan(
        q=q,
        k=k,
        v=v,
        log_decay=_checked_log_decay(log_decay, k, per_channel=True),
        beta=None,
        memory=memory,
        key_sum=key_sum,
        key_mask=key_mask,
        cu_seqlens=cu_seqlens,
        feature=feature_map or "identity",
        causal=bool(causal),
        normalize=bool(normalize),
        return_state=bool(return_state),
        scale=1.0,
        eps=float(eps),
    )
    output, memory, key_sum, _ = _operators.scan(call)
    return (output, (memory, key_sum)) if return_state else output


@overload
def delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    *,
    log_decay: Tensor | None = ...,
    scale: float | None = ...,
    normalize_qk: bool = ...,
    key_mask: Tensor | None = ...,
    cu_seqlens: Tensor | None = ...,
    state: Tensor | None = ...,
    return_state: Literal[False] = ...,
) -> Tensor: ...
@overload
def delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    *,
    log_decay: Tensor | None = ...,
    scale: float | None = ...,
    normalize_qk: bool = ...,
    key_mask: Tensor | None = ...,
    cu_seqlens: Tensor | None = ...,
    state: Tensor | None = ...,
    return_state: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    *,
    log_decay: Tensor | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    key_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state: Tensor | None = None,
    return_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The gated delta rule: each token moves the value stored under its key toward its own.

    It is always causal. With a = exp(log_decay):

        P   = a_t S_{t−1}
        S_t = P + beta_t k_t (v_t − Pᵀ k_t)ᵀ
        y_t = scale · q_tᵀ S_t

    Args:
        q: (N,L,H,E).
        k: (N,L,G,E).
        v: (N,L,G,D).
        beta: (N,L,G). The state stays bounded while 0 ≤ beta_t ‖k_t‖² ≤ 2.
        log_decay: (N,L,G), at most 0.
        scale: 1/√E by default.
        normalize_qk: First scale q and k by 1/√(Σx² + 1e-6).
        key_mask: Bool (N,L), True for a real token. A padded token leaves the state as it was.
        cu_seqlens: Int boundaries [0, ..., L] of sequences packed along L, with N = 1. States
            then have one row per sequence.
        state: S (N,G,E,D) to start from. It is not modified.
        return_state: Also return the final state, in float32 (float64 for float64 input).

    Returns:
        y (N,L,H,D), contiguous; or (y, state).
    """
    q, k, v = _checks.checked_qkv(q, k, v)
    _check_one_key_per_query(q, k, "the delta rule")
    _checks.check_tensor("beta", beta, _checks.FLOATS, q)
    _checks.check_shape("beta", beta, "(N, L, G)", tuple(k.shape[:3]))
    cu_seqlens = _checks.checked_cu_seqlens(cu_seqlens, q, k)
    if state is not None:
        state = _checked_state(state, k, cu_seqlens, "(N, G, E, D)", v.shape[3])
    call = calls.Scan(
        q=q,
        k=k,
        v=v,
        log_decay=_checked_log_decay(log_decay, k, per_channel=False),
        beta=beta,
        memory=state,
        key_sum=None,
        key_mask=_checks.checked_key_mask(key_mask, k),
        cu_seqlens=cu_seqlens,
        feature="unit" if normalize_qk else "identity",
        causal=True,
        normalize=False,
        return_state=bool(return_state),
        scale=_checks.checked_scale(scale, q),
        eps=0.0,
    )
    output, memory, _, _ = _operators.scan(call)
    return (output, memory) if return_state else output
