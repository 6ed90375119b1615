"""Linear attention and the delta rule over a sequence that is split across ranks.

A shard acts on the state as S → M·S + B. Each rank finds its M and B, the ranks work out the state
that enters every shard, and each attends from there. No token leaves its rank.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import functional
from .._support.autocast import without_autocast
from ..functional import checks
from ..functional.checks import check_flags
from ._exchange import even_split, to_heads, to_positions
from ._shards import Group, Shards, agree, shared_errors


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
    group: Group = None,
) -> Tensor:
    """This rank's part of `functional.linear_attention` on the joined shards.

    q (N,L,H,E), k (N,S,G,E), v (N,S,G,D), log_decay (N,L,G) or (N,L,G,E) and key_mask (N,S) are
    this rank's shards. The traffic does not depend on the length.
    """
    options = {"causal": causal, "feature_map": feature_map, "normalize": normalize, "eps": eps}
    attend = partial(
        functional.linear_attention, feature_map=feature_map, normalize=normalize, eps=eps
    )
    with shared_errors(group):
        q, k, v = checks.checked_qkv(q, k, v)
        check_flags(causal=causal)
        if causal:
            checks.check_one_key_per_query(q, k, "causal attention across ranks")
        # Without decay the order of the keys is immaterial, and the state needs no queries.
        ordered = causal and log_decay is not None
        _, (memory, key_sum) = attend(
            _no_queries(k) if ordered else k[:, :0],
            k,
            v,
            causal=ordered,
            log_decay=log_decay,
            key_mask=key_mask,
            return_state=True,
        )
    shards = agree(group, q, k, key_mask, v=v, log_decay=log_decay, **options)

    added = torch.cat([memory, key_sum[..., None]], 3)
    if not causal:
        state = _combined(added, lambda all_: all_.sum(1, keepdim=True).expand_as(all_), shards)
        return attend(q, k[:, :0], v[:, :0], state=(state[..., :-1], state[..., -1]))
    kept = _total_decay(log_decay, key_mask, key_sum)
    state = _entering_state(kept[..., None], added, torch.mul, shards)
    return attend(
        q,
        k,
        v,
        causal=True,
        log_decay=log_decay,
        key_mask=key_mask,
        state=(state[..., :-1], state[..., -1]),
    )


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
    group: Group = None,
) -> Tensor:
    """This rank's part of `functional.delta_attention` on the joined shards.

    q (N,L,H,E), k (N,L,G,E), v (N,L,G,D), beta (N,L,G), log_decay (N,L,G) or (N,L,G,E) and
    key_mask (N,L) are this rank's shards. The traffic does not depend on the length.
    """
    attend = partial(
        functional.delta_attention,
        beta=beta,
        log_decay=log_decay,
        scale=scale,
        normalize_qk=normalize_qk,
    )
    with shared_errors(group):
        q, k, v = checks.checked_qkv(q, k, v)
        checks.check_one_key_per_query(q, k, "the delta rule")
        batch, _, key_heads, width = k.shape
        # Columns of the state evolve apart: [I, 0] with the values [0, v] ends as [M, B].
        start = torch.eye(width, width + v.shape[3], device=k.device, dtype=k.dtype)
        start = start.expand(batch, key_heads, -1, -1)
        wide = pad(v, (width, 0))
        _, end = attend(_no_queries(k), k, wide, key_mask=key_mask, state=start, return_state=True)
    shards = agree(group, q, k, key_mask, v=v, **attend.keywords)
    state = _entering_state(end[..., :width], end[..., width:], torch.matmul, shards)
    return attend(q, k, v, key_mask=key_mask, state=state)


def _no_queries(k: Tensor) -> Tensor:
    """For a pass that wants only the state. The keys would not do: their padding may hold NaN."""
    return k.new_zeros(()).expand(k.shape)


def _total_decay(log_decay: Tensor | None, key_mask: Tensor | None, like: Tensor) -> Tensor:
    """(N,G,E): the share of each row of the state that outlasts this shard."""
    if log_decay is None:
        return torch.ones_like(like)
    if log_decay.dim() == 3:
        log_decay = log_decay[..., None]
    if key_mask is not None:
        log_decay = log_decay.where(key_mask[:, :, None, None], 0)
    return log_decay.sum(1, dtype=like.dtype).exp().expand_as(like)


def _entering_state(
    kept: Tensor, added: Tensor, product: Callable[[Tensor, Tensor], Tensor], shards: Shards
) -> Tensor:
    """The state left by all earlier shards, if this one does S → product(kept, S) + added."""
    split = kept.shape[3]

    def step(state: Tensor, shard: Tensor) -> Tensor:
        return product(shard[..., :split], state) + shard[..., split:]

    def scan(all_: Tensor) -> Tensor:
        empty = torch.zeros_like(all_[:, 0, ..., split:])
        return torch.stack(list(accumulate(all_.unbind(1)[:-1], step, initial=empty)), 1)

    with without_autocast(added):
        return _combined(torch.cat([kept, added], 3), scan, shards)


def _combined(summary: Tensor, combine: Callable[[Tensor], Tensor], shards: Shards) -> Tensor:
    """This rank's entry of `combine`, which works along axis 1 of all ranks' (N,G,...) summaries.

    Each rank combines a few heads for everybody. Gathering everything everywhere would multiply
    the traffic by the number of ranks.
    """
    ranks = len(shards.keys)
    lengths, heads = [1] * ranks, even_split(summary.shape[0] * summary.shape[1], ranks)
    all_ = to_heads(summary.flatten(0, 1)[None, None], lengths, heads, shards)
    result = to_positions(combine(all_), lengths, heads, shards)
    return result.view(*summary.shape[:2], *result.shape[3:])
