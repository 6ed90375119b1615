"""Softmax attention over the keys and values that a decoder has stored. For inference on a CPU."""

from typing import Any

from torch import Tensor

from ..backends import native
from .softmax import _call, _reach, _with_distance_bias


def stored_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    store: Tensor,
    first_head: int,
    *,
    owners: Tensor | None = None,
    key_mask: Tensor | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    scale: float | None = None,
    distance_bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Writes k and v to the last positions of `store`, and attends from there to all of it.

    Only the kernel looks at `store`, `owners` and `key_mask`, so that one recording serves them at
    any length. The caller answers for their shapes and values.

    Args:
        q: (N,L,H,E).
        k: (N,L,G,E), or (N,0,G,E) to add nothing. The same holds for `v`.
        store: (N,S,·,E), in their dtype, with contiguous rows.
        first_head: Of the 2G heads of `store` that hold the keys and then the values.
        owners: Int64 (N,K), K ≤ S − L: the sample of `store` in which each of the first K positions
            is found. Later ones are in a sample's own.
        key_mask: Bool (N,S). The other options too are those of `softmax_attention`.
    """
    call = _call(q, k, v, _reach(causal, window, 0), None, None, scale, **options)
    call = call if distance_bias is None else _with_distance_bias(call, distance_bias, 0)
    if call.k.dtype is not store.dtype or call.v.shape != call.k.shape:
        raise ValueError(
            f"The store holds keys and values of one width in {store.dtype}, but these are "
            f"{tuple(k.shape)} and {tuple(v.shape)} in {call.k.dtype}."
        )
    return native.stored_softmax(call._replace(key_mask=key_mask), store, first_head, owners)
