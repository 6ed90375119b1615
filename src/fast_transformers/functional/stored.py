"""Softmax attention over the keys and values that a decoder has stored. For inference on a CPU."""

from typing import Any

import torch
from torch import Tensor

from ..backends import native
from .softmax import _call, _reach, _with_distance_bias


def stored_attention(
    q: Tensor,
    new: tuple[Tensor, Tensor] | None,
    store: Tensor,
    key_heads: range,
    *,
    owners: Tensor | None = None,
    key_mask: Tensor | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    scale: float | None = None,
    distance_bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Writes `new` to the last positions of `store`, and attends from there to all of it.

    Only the kernel looks at `store`, `owners` and `key_mask`, so that one recording serves them at
    any length. The caller answers for their shapes and values.

    Args:
        q: (N,L,H,E).
        new: Keys and values, (N,L,G,E). With None, the store and the mask may have N/B samples,
            each of which is read by B neighbouring samples of q.
        store: (N,S,·,E), in their dtype, with contiguous rows. Or the int8 rows of a cache, and
            both products are then in bytes.
        key_heads: The G heads of `store` that hold the keys. The values' come next.
        owners: Int64 (N,K), K ≤ S − L: the sample of `store` in which each of the first K positions
            is found. Later ones are in a sample's own.
        key_mask: Bool (N,S). The other options too are those of `softmax_attention`.
    """
    k, v = new or 2 * (q[:, :, : len(key_heads)],)  # These only serve the checks.
    call = _call(q, k, v, _reach(causal, window, 0), None, None, scale, **options)
    call = call if distance_bias is None else _with_distance_bias(call, distance_bias, 0)
    int8 = store.dtype is torch.int8
    fits = int8 or call.k.dtype is store.dtype
    if not fits or call.v.shape != call.k.shape:
        raise ValueError(
            f"The store holds keys and values of one width in {store.dtype}, but these are "
            f"{tuple(k.shape)} and {tuple(v.shape)} in {call.k.dtype}."
        )
    call = call._replace(key_mask=key_mask, int8=int8)
    return native.stored_softmax(call, new is not None, store, key_heads, owners)
