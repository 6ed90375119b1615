"""The delta rule: a state of fixed size, in which a token can overwrite an earlier one."""

from typing import Any, Literal, overload

from torch import Tensor

from .. import _operators
from .._replay.functions import replayable
from ..backends import calls
from . import checks


@overload
def delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    *,
    return_state: Literal[False] = ...,
    **options: Any,
) -> Tensor: ...
@overload
def delta_attention(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, *, return_state: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@replayable  # type: ignore[misc]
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
        log_decay: At most 0. (N,L,G), or (N,L,G,E) for a decay per key channel (a row of S).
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
    q, k, v = checks.checked_qkv(q, k, v)
    checks.check_flags(normalize_qk=normalize_qk, return_state=return_state)
    checks.check_one_key_per_query(q, k, "the delta rule")
    checks.check_tensor("beta", beta, checks.FLOATS, q)
    checks.check_shape("beta", beta, "(N, L, G)", tuple(k.shape[:3]))
    cu_seqlens = checks.checked_cu_seqlens(cu_seqlens, q, k)
    if state is not None:
        state = checks.checked_state(state, k, cu_seqlens, "(N, G, E, D)", v.shape[3])
    call = calls.Scan(
        q=q,
        k=k,
        v=v,
        log_decay=checks.checked_log_decay(log_decay, k),
        beta=beta,
        memory=state,
        key_sum=None,
        key_mask=checks.checked_key_mask(key_mask, k),
        cu_seqlens=cu_seqlens,
        feature="unit" if normalize_qk else "identity",
        causal=True,
        normalize=False,
        return_state=bool(return_state),
        scale=checks.checked_scale(scale, q),
        eps=0.0,
    )
    output, memory, _, _ = _operators.scan(call)
    return (output, memory) if return_state else output
