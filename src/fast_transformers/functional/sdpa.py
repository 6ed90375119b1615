"""torch's scaled_dot_product_attention, with its layout and broadcasting, on our kernels."""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as torch_attention

from .. import backends
from .._masks.pattern import split_mask
from .._support.copies import own_copy
from .._support.torch_internals.tensors import recorded
from .._support.torch_internals.tracing import is_eager
from .._support.values import broadcasts
from . import checks
from .softmax import softmax_attention


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A replacement for torch's function of this name. Unlike in the others, heads come first.

    The leading dimensions broadcast, and may be absent. No L×S weights are stored, even with
    dropout. Nested tensors, and those on other devices than the CPU, are passed on to torch.

    Args:
        query: (...,H,L,E).
        key: (...,G,S,E).
        value: (...,G,S,D).
        attn_mask: Broadcasts to (...,H,L,S). Bool: True may attend. Float: added to the scores,
            and differentiable. Or a causal bias from `torch.nn.attention.bias`.
        dropout_p: The chance that a normalised weight is dropped, in training or not. It follows
            `torch.manual_seed`, but drops other weights than torch would.
        is_causal: Allow j ≤ i, whatever L and S are, on top of any mask.
        scale: 1/√E by default.
        enable_gqa: Let G be any divisor of H.

    Returns:
        (...,H,L,D), laid out in memory as torch would. A query with no allowed key gives zeros.
    """
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    return heads_first(query, key, value, attn_mask, dropout_p, is_causal, **options)


def heads_first(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    int8: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, with the option that torch's lacks."""
    checks.check_flags(is_causal=is_causal, enable_gqa=enable_gqa)
    tensors = {"query": query, "key": key, "value": value}
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}.")
        if x.dim() < (least := 3 if enable_gqa else 2):
            raise ValueError(f"{name} is {tuple(x.shape)}, but needs {least} dimensions or more.")
    if any(not x.is_nested and not _heads(x) for x in (key, value)):
        return query @ key.mT @ value  # Empty. torch 2.9 would divide by the heads, and crash.
    elsewhere = not query.is_cpu and not backends.requested()
    if elsewhere or any(x.is_nested or x.numel() == 0 for x in tensors.values()):
        options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
        return torch_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)

    offset = 0
    if is_causal_bias(attn_mask):
        if is_causal:
            raise ValueError("attn_mask is a causal bias, so is_causal must be False.")
        offset, attn_mask, is_causal = _offset(attn_mask, query, key), None, True
    leading = _leading_shape(query, key, value, enable_gqa)
    *batch, heads = leading or [1]
    key_heads = math.lcm(_heads(key), _heads(value))
    q, k, v = (
        _with_heads(_folded(x, batch), count).transpose(1, 2)
        for x, count in ((query, heads), (key, key_heads), (value, key_heads))
    )
    if not (q.shape[3] == k.shape[3] and k.shape[1] == v.shape[1]):
        raise ValueError(f"{_shapes(query, key, value)}, but must end in (L, E), (S, E), (S, D).")
    key_mask = mask = None
    if attn_mask is not None:
        _check_mask(attn_mask, query, (*leading, q.shape[1], k.shape[1]))
        key_mask, mask = split_mask(_folded(_unexpanded(attn_mask), batch, spare=True), k.shape[1])
    fuses = not dropout_p and _torch_fuses(query, key, value, attn_mask, enable_gqa)
    if is_eager() and recorded(q, k, v, mask):
        # torch's fused kernel keeps its arguments, but for a mask that it converts. Its other
        # path keeps only what it has computed from them.
        key_mask = own_copy(key_mask)
        keeps_floats = fuses and not torch.is_autocast_enabled("cpu")
        if mask is not None and not (keeps_floats and mask.is_floating_point()):
            mask = own_copy(mask)
        if not fuses:
            q, k, v = map(own_copy, (q, k, v))
    y = softmax_attention(
        q,
        k,
        v,
        causal=is_causal,
        offset=offset,
        key_mask=key_mask,
        mask=mask,
        scale=scale,
        dropout=dropout_p,
        int8=int8,
    ).transpose(1, 2)
    if fuses:
        return _in_order_of(query, y)
    return y.contiguous().view(*leading, *y.shape[2:])


def is_causal_bias(mask: object) -> bool:
    # Importing that module takes seconds, and whoever has such a bias has done it.
    biases = sys.modules.get("torch.nn.attention.bias")
    return biases is not None and isinstance(mask, biases.CausalBias)


def _offset(bias: Any, query: Tensor, key: Tensor) -> int:
    """The key position of the first query."""
    made_for, given = (bias.seq_len_q, bias.seq_len_kv), (query.shape[-2], key.shape[-2])
    if bias.variant.name == "UPPER_LEFT" or made_for[0] == made_for[1]:
        return 0
    if made_for != given:
        raise ValueError(f"attn_mask is a causal bias for {made_for}, but (L, S) is {given}.")
    return given[1] - given[0]


def _shapes(*tensors: Tensor) -> str:
    return "query, key and value are " + ", ".join(str(tuple(x.shape)) for x in tensors)


def _heads(x: Tensor) -> int:
    return int(x.shape[-3]) if x.dim() > 2 else 1


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> list[int]:
    """The output's shape before (L,D)."""
    leading = list(query.shape[:-2])
    for x in key, value:
        sizes = list(x.shape[:-2])
        if grouped and _heads(query) % _heads(x):
            raise ValueError(
                f"{_shapes(query, key, value)}, but the heads of the last two must divide query's."
            )
        if grouped:
            sizes[-1] = 1
        leading = [1] * (len(sizes) - len(leading)) + leading
        for axis in range(-len(sizes), 0):
            if leading[axis] == 1:
                leading[axis] = sizes[axis]
            elif sizes[axis] != 1 and sizes[axis] != leading[axis]:
                raise ValueError(
                    f"{_shapes(query, key, value)}, whose leading dimensions do not broadcast. "
                    "For fewer key heads than query heads, pass enable_gqa=True."
                )
    return leading


def _check_mask(mask: Tensor, query: Tensor, full: tuple[int, ...]) -> None:
    checks.check_tensor("attn_mask", mask, checks.BOOL + checks.FLOATS, query, "query")
    if not broadcasts(mask.shape, full):
        raise ValueError(
            f"attn_mask is {tuple(mask.shape)}, which does not broadcast to (..., L, S) = {full}."
        )


def _unexpanded(mask: Tensor) -> Tensor:
    """One copy of whatever `expand` has repeated."""
    if mask.requires_grad or not is_eager() or 0 not in mask.stride():
        return mask
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def _folded(x: Tensor, batch: list[int], spare: bool = False) -> Tensor:
    """4-D, with all of `batch` in the first axis. With `spare`, that may stay 1."""
    if x.dim() == 4 and len(batch) == 1 and x.shape[0] == batch[0]:
        return x
    last = (1, 1, 1, *x.shape)[-3:]
    if spare and x.numel() == math.prod(last):
        return x.reshape(1, *last)
    return x.expand(*batch, *last).reshape(-1, *last)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[1] == heads:
        return x
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def _torch_fuses(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    """Whether torch's output would follow its query in memory. Callers `view` it, so ours must."""
    return (
        q.dim() == k.dim() == 4
        and k.shape == v.shape
        and q.shape[0] == k.shape[0]
        and (grouped or q.shape[1] == k.shape[1])
        and q.stride(3) == k.stride(3) == v.stride(3) == 1
        and (mask is None or (mask.dim() in (2, 4) and not mask.requires_grad))
    )


def _in_order_of(query: Tensor, y: Tensor) -> Tensor:
    samples, heads, positions, _ = query.stride()
    if heads >= positions:
        return y.contiguous()
    if 0 < samples < positions:
        return y.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    return y
