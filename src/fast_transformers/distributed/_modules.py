"""Sequence parallelism for the attention layers of a model."""

from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._masks.lengths import padding_and_bias
from .._masks.objects import MaskLike
from .._masks.resolving import is_triangular, resolve_masks
from .._support.options import check_is_module
from .._support.values import MaskError
from ..attention import AttentionLayer, InnerAttention
from ..functional.rotary import rotate
from ..masking import TriangularCausalMask
from ._context import Sharded
from ._shards import Group, Shards, agree, shared_errors

_Model = TypeVar("_Model", bound=nn.Module)


def sequence_parallel(model: _Model, group: Group = None) -> _Model:
    """Make every AttentionLayer in `model` attend across the shards of all ranks, in place.

    Each rank then passes its own piece of the sequence, with masks for that piece: a
    TriangularCausalMask makes the whole sequence causal. The state_dict stays as it was. Parameter
    gradients cover this rank's tokens only, so reduce them as usual, for example with DDP.

    Returns:
        `model`.
    """
    check_is_module(model)
    layers = [layer for layer in model.modules() if isinstance(layer, AttentionLayer)]
    if not layers:
        raise ValueError(
            f"{type(model).__name__} holds no AttentionLayer. Pass one, an encoder or a decoder."
        )
    for layer in layers:
        inner = layer.inner_attention
        if not (isinstance(inner, InnerAttention) and inner._has_rule()):
            raise ValueError(
                f"{type(inner).__name__} cannot be split across ranks. A type can if it states its "
                "rule as `attend`, as full, local and the linear and gated types do."
            )
    for layer in layers:
        inner = layer.inner_attention
        inner.forward = partial(_attend_in, layer, inner, group)
    guarded: list[nn.Module] = [model, *layers]
    for module in guarded:
        module.forward = partial(_guarded, module, group)
    return model


def _guarded(module: nn.Module, group: Group, /, *args: Any, **kwargs: Any) -> Any:
    with shared_errors(group):
        return type(module).forward(module, *args, **kwargs)


def _attend_in(layer: AttentionLayer, inner: Any, group: Group, /, *args: Any, **kw: Any) -> Tensor:
    """`_attend`, with the options that the layer has by now."""
    turn: dict[str, Any] = {"base": layer.rotary_base, "fraction": layer.rotary_fraction}
    turn |= {"scaling": layer.rotary_scaling, "again": True}
    return _attend(inner, group, layer.rotary, *args, turn=turn, **kw)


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
    cu_seqlens: Tensor | None = None,
    turn: dict[str, Any] | None = None,
    rotate_again: object = None,
) -> Tensor:
    """The `forward` of a sequence-parallel inner attention."""
    with shared_errors(group):
        if cu_seqlens is not None:
            raise ValueError("cu_seqlens is given, but ranks share one sequence for each sample.")
        queries, keys, values = attention._inputs(queries, keys, values, query_lengths)
        inputs = attention._gate_inputs(inputs, keys)
        masks = resolve_masks(
            queries,
            keys,
            attn_mask,
            key_lengths,
            causal=attention.always_causal,
            biases="none",
            attention=attention,
        )
        real_queries = padding_and_bias(query_lengths, queries, "query_lengths")[0]
        # On a shard of one token the triangle is all True, but it still means causal.
        if isinstance(attn_mask, TriangularCausalMask) and is_triangular(attn_mask):
            masks = masks._replace(causal=True)
        if masks.mask is not None or (masks.causal and not attention.can_be_causal):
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
        (queries,) = rotate(_tokens_before(queries, real_queries, shards), queries, **turn or {})
        (keys,) = rotate(_tokens_before(keys, masks.key_mask, shards), keys, **turn or {})
    output: Tensor = attention.attend(queries, keys, values, Sharded(masks, inputs, shards))
    return output


def _tokens_before(x: Tensor, real: Tensor | None, shards: Shards) -> Tensor:
    """(N,1): how many real tokens of each sample the earlier ranks hold."""
    counts = torch.zeros(len(shards.keys), x.shape[0], dtype=torch.int64, device=x.device)
    counts[shards.rank] = x.shape[1] if real is None else real.sum(1)
    dist.all_reduce(counts, group=shards.group)
    return counts[: shards.rank].sum(0)[:, None]
