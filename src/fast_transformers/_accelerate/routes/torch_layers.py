"""Routes for torch's Linear, MultiheadAttention and Transformer layers."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ..._layers.dense import add_dropped, normalize, project, project_dropped
from ..._layers.quantized import QuantizedLinear
from ..._masks.pattern import combined, split_mask
from ..._support.copies import own_copy
from ..._support.plain import runs_shipped_code, shipped_methods
from ..._support.torch_internals.modules import has_global_hooks, has_hooks
from ..._support.torch_internals.tensors import recorded
from ...functional import dense
from ...functional.dense import linear
from ..padding import attend, start
from . import limits
from .limits import int8_option, obstacle, too_small
from .route import AS_FAST, is_patched
from .watch import Unwatched, under

_PATCHED = "torch's code for it is patched"


def _patched(module: nn.Module, kind: type | None = None) -> str | None:
    return None if runs_shipped_code(module, kind, but="forward") else _PATCHED


def is_bare(module: Any, kind: type) -> bool:
    """Whether a module is plain, but for a route of ours. A quantised layer counts as a Linear."""
    kind = QuantizedLinear if kind is nn.Linear and type(module) is QuantizedLinear else kind
    if has_global_hooks() or not runs_shipped_code(module, kind, but="forward"):
        return False
    return not has_hooks(module) and not is_patched(module)


def _layer_obstacle(module: nn.Module, attention: Any, x: Tensor, *others: Any) -> str | None:
    if reason := obstacle(x, *others) or _patched(module):
        return reason
    if _patched(attention, nn.MultiheadAttention) or is_patched(attention):
        return "its attention is not torch's own"
    dropout = attention.dropout if attention.training else 0.0
    return too_small(x.numel() * attention.embed_dim, limits.SMALLEST_LAYER, dropout)


class Dense(Unwatched):
    label = "dense layer"

    def compute(self, input: Tensor) -> Any:
        if self.declines(obstacle(input) or (None if shipped_methods(nn.Linear) else _PATCHED)):
            return self.stock(input)
        return self.counted(dense.short_linear, start(input), self.module.weight, self.module.bias)


class Int8Dense(Unwatched):
    label = "int8 product"

    def compute(self, /, *args: Tensor, **named: Tensor) -> Any:
        (x,) = *args, *named.values()  # A Conv1D has another name for it than a Linear.
        return self.counted(self.stock, x)


class Norm(Unwatched):
    label = "norm"

    def compute(self, input: Tensor) -> Any:
        norm = self.module
        is_small = isinstance(input, Tensor) and input.numel() < dense.SMALLEST_TRAINED
        if self.declines(AS_FAST if is_small else obstacle(input) or _patched(norm, nn.LayerNorm)):
            return self.stock(input)
        options = norm.normalized_shape, norm.weight, norm.bias, norm.eps
        return self.counted(dense.layer_norm, input, *options)


class MultiHead(Unwatched):
    """Without the copies that torch makes to put heads first."""

    label = "attention and its projections"

    def compute(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> Any:
        module, padding, mask = self.module, key_padding_mask, attn_mask
        call = query, key, value, padding, need_weights, mask, average_attn_weights, is_causal
        reason = _layer_obstacle(module, module, query, key, value, padding, mask)
        if need_weights and not reason:
            reason = "it is asked for its weights: pass need_weights=False"
        if reason:
            self.declines(reason)
            return self.stock(*call)
        if not _is_usual(module, query, key, value, padding, mask) or (is_causal and mask is None):
            return under(self, self.stock, call, {})
        return self.counted(self._attend, query, key, value, padding, mask, is_causal), None

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, padding: Any, mask: Any, is_causal: bool
    ) -> Tensor:
        module = self.module
        if query is key is value:
            query = key = value = start(query)
        if module.batch_first and recorded(*module.parameters()):  # torch's transposes copy them.
            copies = {x: own_copy(x) for x in {query, key, value}}
            query, key, value = copies[query], copies[key], copies[value]
        q, k, v = _projections(module, query, key, value)
        if not module.batch_first:
            q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        # As in torch, the hint replaces the mask unless there is padding too.
        causal = bool(is_causal) and padding is None
        key_mask, mask = _masks(padding, None if causal else mask, q.shape[0])
        if mask is not None and mask.is_floating_point() and recorded(q, k, v, mask):
            mask = own_copy(mask)
        y = _attend(module, q, k, v, causal=causal, key_mask=key_mask, mask=mask)
        return _out_projection(module, y if module.batch_first else y.transpose(0, 1))


def _is_usual(
    module: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding: Tensor | None,
    mask: Tensor | None,
) -> bool:
    """False for the rarer options, and for mistakes, which torch should report."""
    if module.bias_k is not None or module.add_zero_attn:
        return False
    if not all(x.dim() == 3 and x.numel() for x in (query, key, value)):
        return False
    q, k, v = (
        x.shape if module.batch_first else x.transpose(0, 1).shape for x in (query, key, value)
    )
    batch, queries, keys = q[0], q[1], k[1]
    return (
        (q[2], k, v) == (module.embed_dim, (batch, keys, module.kdim), (batch, keys, module.vdim))
        and (padding is None or padding.shape == (batch, keys))
        and (
            mask is None
            or mask.shape in ((queries, keys), (batch * module.num_heads, queries, keys))
        )
        and all(
            x is None or x.dtype == torch.bool or x.is_floating_point() for x in (padding, mask)
        )
    )


def _projections(module: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """q, k and v, each with its last axis split into (H,E)."""
    packed, bias, heads = module.in_proj_weight, module.in_proj_bias, module.num_heads
    if packed is not None and query is key is value:
        return tuple(linear(query, packed, bias).unflatten(-1, (3, heads, -1)).unbind(-3))
    separate = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    weights = separate if packed is None else packed.chunk(3)
    biases = [None] * 3 if bias is None else bias.chunk(3)
    parts = zip((query, key, value), weights, biases, strict=True)
    return tuple(linear(*part).unflatten(-1, (heads, -1)) for part in parts)


def _masks(
    padding: Tensor | None, mask: Tensor | None, batch: int
) -> tuple[Tensor | None, Tensor | None]:
    """Our key_mask and mask from torch's, in which True blocks."""
    if mask is not None:
        mask = ~mask if mask.dtype == torch.bool else mask
        mask = mask.unflatten(0, (batch, -1)) if mask.dim() == 3 else mask
    if padding is None:
        return None, mask
    padding = ~padding if padding.dtype == torch.bool else padding
    key_mask, bias = split_mask(padding[:, None, None], padding.shape[1])
    return key_mask, combined(mask, bias)


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, **masks: Any) -> Tensor:
    dropout = module.dropout if module.training else 0.0
    int8 = int8_option(module, q.shape[1], k.shape[1], q, k, v, masks.get("mask"))
    y: Tensor = attend(q, k, v, dropout=dropout, **masks, **int8)
    return y


def _out_projection(module: Any, y: Tensor) -> Tensor:
    return linear(y.flatten(2), module.out_proj.weight, module.out_proj.bias)


def _through_blocks(layer: Any, x: Tensor, *attentions: Callable[[Tensor], Tensor]) -> Tensor:
    """The residual blocks of either kind of layer, which numbers its norms and dropouts from 1."""

    def feed_forward(x: Tensor) -> Tensor:
        hidden = project_dropped(layer.linear1, x, layer.activation, layer.dropout)
        return project(layer.linear2, hidden)

    for number, block in enumerate((*attentions, feed_forward), 1):
        norm, dropout = getattr(layer, f"norm{number}"), getattr(layer, f"dropout{number}")
        if layer.norm_first:
            x = add_dropped(None, x, block(normalize(norm, x)), dropout)
        else:
            x = add_dropped(norm, x, block(x), dropout)
    return x


def _attention_block(
    attention: nn.Module, memory: Tensor | None, mask: Any, padding: Any, causal: bool, x: Tensor
) -> Tensor:
    keys = x if memory is None else memory
    y: Tensor = attention(
        x,
        keys,
        keys,
        attn_mask=mask,
        key_padding_mask=padding,
        need_weights=False,
        is_causal=causal,
    )[0]
    return y


def _additive(mask: Tensor | None, x: Tensor) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=x.dtype).masked_fill_(mask, -math.inf)


class EncoderLayer(Unwatched):
    label = "feed-forward, norms and dropout"

    def compute(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Any:
        layer, masks = self.module, (src_mask, src_key_padding_mask, is_causal)
        unmasked = src_mask is None and src_key_padding_mask is None
        if isinstance(src, Tensor) and src.is_nested and unmasked:
            return self._nested(src, is_causal)
        reason = _layer_obstacle(layer, layer.self_attn, src, *masks[:2])
        if is_causal and src_mask is None:
            reason = reason or "is_causal came without its mask"
        if self.declines(reason):
            return self.stock(src, *masks)
        if has_hooks(layer.self_attn) or has_global_hooks():  # They expect what torch would pass.
            masks = _additive(src_mask, src), _additive(src_key_padding_mask, src), is_causal
        block = partial(_attention_block, layer.self_attn, None, *masks)
        return self.counted(_through_blocks, layer, start(src), block)

    def _nested(self, src: Tensor, is_causal: bool) -> Any:
        """In inference an encoder strips its padding, and passes a nested tensor."""
        layer, attention = self.module, self.module.self_attn
        if not src.is_cpu or src.layout is not torch.strided or src.dim() != 3:
            self.declines(obstacle(src))
            return self.stock(src, None, None, is_causal)
        sequences = src.unbind()
        x, lengths = torch.cat(sequences)[None], [len(sequence) for sequence in sequences]
        reason = _layer_obstacle(layer, attention, x)
        if any(map(has_hooks, layer.modules())):
            reason = "a hook expects its nested input"
        if self.declines(reason):
            return self.stock(src, None, None, is_causal)
        cu_seqlens = torch.tensor([0, *accumulate(lengths)], device="cpu")

        def block(x: Tensor) -> Tensor:
            y = _attend(attention, *_projections(attention, x, x, x), cu_seqlens=cu_seqlens)
            return _out_projection(attention, y)

        y = self.counted(_through_blocks, layer, x, block)
        return torch.nested.as_nested_tensor(list(y[0].split(lengths)))


class DecoderLayer(Unwatched):
    label = EncoderLayer.label

    def compute(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        layer = self.module
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        masks_and_hints = *masks, tgt_is_causal, memory_is_causal
        if self.declines(_layer_obstacle(layer, layer.self_attn, tgt, memory, *masks)):
            return self.stock(tgt, memory, *masks_and_hints)
        own = partial(_attention_block, layer.self_attn, None, *masks_and_hints[::2])
        cross = partial(_attention_block, layer.multihead_attn, memory, *masks_and_hints[1::2])
        return self.counted(_through_blocks, layer, start(tgt), own, cross)
