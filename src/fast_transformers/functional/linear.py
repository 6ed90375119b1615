"""Linear attention: attention through a state of fixed size."""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import _operators
from .._replay.functions import replayable
from ..backends import calls
from . import checks

LinearState = tuple[Tensor, Tensor]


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
    q: Tensor, k: Tensor, v: Tensor, *, return_state: Literal[False] = ..., **options: Any
) -> Tensor: ...
@overload
def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_state: Literal[True], **options: Any
) -> tuple[Tensor, LinearState]: ...
@replayable  # type: ignore[misc]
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
    q, k, v = checks.checked_qkv(q, k, v)
    key_mask = checks.checked_key_mask(key_mask, k)
    cu_seqlens = checks.checked_cu_seqlens(cu_seqlens, q, k)
    checks.check_flags(causal=causal, normalize=normalize, return_state=return_state)
    if feature_map not in ("elu", None):
        raise ValueError(
            f'feature_map is {feature_map!r}, but must be "elu" or None. '
            "Apply any other map to q and k first, and pass None."
        )
    if log_decay is not None and not causal:
        raise ValueError("log_decay needs causal=True: decay follows the order of the tokens.")
    if causal and q.shape[1] != k.shape[1]:
        if log_decay is not None or return_state:
            checks.check_one_key_per_query(q, k, "log_decay or return_state")
        k, v, key_mask = _aligned(q.shape[1], k, v, key_mask)
    memory = key_sum = None
    if state is not None:
        if not isinstance(state, (tuple, list)) or len(state) != 2:
            raise TypeError("state must be the pair (S, z) that return_state=True gives.")
        memory = checks.checked_state(state[0], k, cu_seqlens, "S (N, G, E, D)", v.shape[3])
        key_sum = checks.checked_state(state[1], k, cu_seqlens, "z (N, G, E)")
    call = calls.Scan(
        q=q,
        k=k,
        v=v,
        log_decay=checks.checked_log_decay(log_decay, k),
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
