"""Softmax attention over a sequence that is split across ranks."""

from functools import partial

import torch
from torch import Tensor

from .. import functional
from ..functional import checks
from ..functional.weights import repeat_heads
from ._exchange import even_split, to_heads, to_positions, with_halo
from ._shards import Group, agree, shared_errors


def softmax_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    key_mask: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi: Tensor | None = None,
    group: Group = None,
) -> Tensor:
    """This rank's part of `functional.softmax_attention` on the joined shards.

    With a window, a rank fetches only the keys and values that its queries reach. Without one, the
    ranks trade positions for heads, attend over the whole sequence, and trade back.

    q (N,L,H,E), k (N,S,G,E), v (N,S,G,D) and key_mask (N,S) are this rank's shards. `causal` and
    `window` count positions in the whole sequence.
    """
    attend = partial(
        functional.softmax_attention,
        causal=causal,
        window=window,
        scale=scale,
        dropout=dropout,
        softcap=softcap,
        sinks=sinks,
        alibi=alibi,
    )
    with shared_errors(group):
        q, k, v = checks.checked_qkv(q, k, v)
        key_mask = checks.checked_key_mask(key_mask, k)
        attend(q[:, :0], k[:, :0], v[:, :0])  # Checks the options.
        if window is not None:
            checks.check_one_key_per_query(q, k, "a window across ranks")
    shards = agree(group, q, k, key_mask, v=v, **attend.keywords)
    if shards.padded and key_mask is None:
        key_mask = k.new_ones(k.shape[:2], dtype=torch.bool)

    if window is not None:
        left, right = int(window[0]), 0 if causal else int(window[1])
        k, v = with_halo(k, left, right, shards), with_halo(v, left, right, shards)
        if key_mask is not None:
            key_mask = with_halo(key_mask.byte(), left, right, shards).bool()
        return attend(q, k, v, key_mask=key_mask, offset=min(left, sum(shards.keys[: shards.rank])))

    ranks = len(shards.keys)
    dealt = k.shape[2] * _key_head_copies(q.shape[2], k.shape[2], ranks)
    k, v = repeat_heads(k, dealt), repeat_heads(v, dealt)
    key_heads = even_split(k.shape[2], ranks)
    heads = [count * q.shape[2] // k.shape[2] for count in key_heads]
    q = to_heads(q, shards.queries, heads, shards)
    k, v = (to_heads(x, shards.keys, key_heads, shards) for x in (k, v))
    if key_mask is not None:
        one_each = key_mask.byte()[:, :, None].expand(-1, -1, ranks)
        key_mask = to_heads(one_each, shards.keys, [1] * ranks, shards)[:, :, 0].bool()
    scores = {"sinks": sinks, "alibi": alibi}
    per_head = {name: x.split(heads)[shards.rank] for name, x in scores.items() if x is not None}
    if heads[shards.rank]:
        output = attend(q, k, v, key_mask=key_mask, **per_head)
    else:
        # More ranks than heads. The sums keep this one in the backward pass.
        output = q.new_empty(*q.shape[:3], v.shape[3])
        for x in q, k, v, *per_head.values():
            output = output + x.sum()
    return to_positions(output, shards.queries, heads, shards)


def _key_head_copies(heads: int, key_heads: int, ranks: int) -> int:
    """The fewest copies of each key head that leave the busiest rank the least work."""
    sharing = heads // key_heads
    divisors = [copies for copies in range(1, sharing + 1) if sharing % copies == 0]
    return min(divisors, key=lambda n: max(even_split(key_heads * n, ranks)) * (sharing // n))
