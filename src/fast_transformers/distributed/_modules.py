"""Sequence parallelism for the attention layers of a model."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import attention as types
from ..attention._masks import MaskError, MaskLike, Masks, padding_mask, resolve_masks
from ..feature_maps.base import is_plain_elu
from ..functional._rotary import rotate
from ..masking import TriangularCausalMask
from ._scan import delta_attention, linear_attention
from ._shards import Group, Shards, agree, shared_errors
from ._softmax import softmax_attention

_Model = TypeVar("_Model", bound=nn.Module)


def sequence_parallel(model: _Model, group: Group = None) -> _Model:
    """Make every AttentionLayer in `model` attend across the shards of all ranks, in place.

    Each rank then passes its own piece of the sequence, with masks for that piece: a
    TriangularCausalMask makes the whole sequence causal. The state_dict stays as it was. Parameter
    gradients cover this rank's tokens only, so reduce them as usual, for example with DDP.

    Returns:
        `model`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module.")
    layers = [layer for layer in model.modules() if isinstance(layer, types.AttentionLayer)]
    if not layers:
        raise ValueError(
            f"{type(model).__name__} holds no AttentionLayer. Pass one, an encoder or a decoder."
        )
    for layer in layers:
        if type(layer.inner_attention) not in _RULES:
            raise ValueError(
                f"{type(layer.inner_attention).__name__} cannot be split across ranks. These can: "
                f"{', '.join(kind.__name__ for kind in _RULES)}."
            )
    for layer in layers:
        inner = layer.inner_attention
        inner.forward = partial(_attend, inner, group, layer.rotary)
    guarded: list[nn.Module] = [model, *layers]
    for module in guarded:
        module.forward = partial(_guarded, module, group)
    return model


def _guarded(module: nn.Module, group: Group, /, *args: Any, **kwargs: Any) -> Any:
    with shared_errors(group):
        return type(module).forward(module, *args, **kwargs)


def _attend(
    attention: Any,
    group: Group,
    rotary: bool,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attn_mask: MaskLike = None,
    query_lengths: MaskLike = None,
    key_lengths: MaskLike = None,
    *,
    inputs: Tensor | None = None,
) -> Tensor:
    """The `forward` of a sequence-parallel inner attention."""
    with shared_errors(group):
        masks = resolve_masks(queries, keys, attn_mask, key_lengths, causal=attention.always_causal)
        real_queries = padding_mask(query_lengths, queries, "query_lengths")
        # On a shard of one token the triangle is all True, but it still means causal.
        masks = masks._replace(causal=masks.causal or isinstance(attn_mask, TriangularCausalMask))
        if masks.mask is not None or (masks.causal and type(attention) is types.LinearAttention):
            raise MaskError(
                f"attn_mask has a pattern that {type(attention).__name__} cannot apply across "
                "ranks. Pass None, or a TriangularCausalMask to a type that can be causal."
            )
    call = {"v": values, "attention": type(attention).__name__, "rotary": rotary}
    shards = agree(group, queries, keys, masks.key_mask, **call)
    if rotary:
        if shards.queries != shards.keys:
            raise ValueError("rotary across ranks is for self attention: one key per query.")
        # The layer has turned them by their place in the shard, and rotations add up.
        real_queries = masks.key_mask if real_queries is None else real_queries
        (queries,) = rotate(_tokens_before(queries, real_queries, shards), queries)
        (keys,) = rotate(_tokens_before(keys, masks.key_mask, shards), keys)
    return _RULES[type(attention)](attention, queries, keys, values, masks, inputs, group)


def _tokens_before(x: Tensor, real: Tensor | None, shards: Shards) -> Tensor:
    """(N,1): how many real tokens of each sample the earlier ranks hold."""
    counts = torch.zeros(len(shards.keys), x.shape[0], dtype=torch.int64, device=x.device)
    counts[shards.rank] = x.shape[1] if real is None else real.sum(1)
    dist.all_reduce(counts, group=shards.group)
    return counts[: shards.rank].sum(0)[:, None]


def _softmax(
    attention: Any, q: Tensor, k: Tensor, v: Tensor, masks: Masks, _: object, group: Group
) -> Tensor:
    return softmax_attention(
        q,
        k,
        v,
        causal=masks.causal,
        window=attention.window(),
        key_mask=masks.key_mask,
        scale=attention._scale,
        dropout=attention._dropout_rate,
        group=group,
    )


def _features(
    attention: Any, q: Tensor, k: Tensor, v: Tensor, masks: Masks, _: object, group: Group
) -> Tensor:
    attend = partial(
        linear_attention,
        causal=masks.causal,
        eps=attention.eps,
        key_mask=masks.key_mask,
        group=group,
    )
    if is_plain_elu(attention.feature_map):
        return attend(q, k, v)
    # States add up only if all ranks use the same random features, whatever their seeds.
    attention.feature_map.new_feature_map(q.device)
    for buffer in attention.feature_map.buffers():
        dist.broadcast(buffer, group=group, group_src=0)
    q, k = attention._features(q, k, masks.key_mask)
    wide = torch.promote_types(q.dtype, v.dtype)
    return attend(q.to(wide), k.to(wide), v.to(wide), feature_map=None).to(v.dtype)


def _gated(
    attend: Callable[..., Tensor],
    attention: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: Masks,
    inputs: Tensor | None,
    group: Group,
) -> Tensor:
    gates = attention._gates(inputs, k, masks.key_mask)
    return attend(q, k, v, key_mask=masks.key_mask, group=group, **gates)


_RULES: dict[type, Callable[..., Tensor]] = {
    types.FullAttention: _softmax,
    types.LocalAttention: _softmax,
    types.LinearAttention: _features,
    types.CausalLinearAttention: _features,
    types.RetentionAttention: partial(_gated, partial(linear_attention, causal=True)),
    types.GatedLinearAttention: partial(_gated, partial(linear_attention, causal=True)),
    types.DeltaAttention: partial(_gated, partial(delta_attention, normalize_qk=True)),
}
