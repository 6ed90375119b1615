"""Attention alone, on 4,096 tokens with 8 heads of 64."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import elu, pad
from works import (
    ORIGINAL,
    E,
    H,
    L,
    Row,
    Work,
    heads_first,
    module,
    qkv_inputs,
    random,
    sdpa,
    shared,
    stored_heads_first,
    work_of,
)


def chunked_causal_linear(q: Tensor, k: Tensor, v: Tensor, chunk: int = 64) -> Tensor:
    """Plain PyTorch on (N,H,L,·) tensors. A column of ones in v yields the normaliser."""
    size = min(chunk, q.shape[2])
    q, k, v = (
        x.unflatten(2, (-1, size)) for x in (elu(q) + 1, elu(k) + 1, pad(v, (0, 1), value=1))
    )
    writes = k.mT @ v
    y = (q @ (writes.cumsum(2) - writes) + (q @ k.mT).tril() @ v).flatten(2, 3)
    return y[..., :-1] / (y[..., -1:] + 1e-6)


def chunked(*, exact: bool, train: bool = False) -> Work:
    return work_of(heads_first(chunked_causal_linear), stored_heads_first(qkv_inputs()), train)


def flex_local(*, exact: bool) -> Work:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = create_block_mask(
        lambda n, h, i, j: (j >= i - 64) & (j < i + 64), None, None, L, L, device="cpu"
    )
    attend = partial(torch.compile(flex_attention), block_mask=blocks)
    return work_of(heads_first(attend), stored_heads_first(qkv_inputs()))


def _our_delta(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Any:
    attend = import_module("fast_transformers.functional").delta_attention
    return attend(q, k, v, beta, log_decay=decay, normalize_qk=True)


def _transformers_delta(*inputs: Tensor) -> Any:
    qwen = import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    return qwen.torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]


def delta(attend: Callable[..., Tensor], *, exact: bool, train: bool = False) -> Work:
    *qkv, decay, beta = random(*3 * [(1, 1024, 16, 128)], *2 * [(1, 1024, 16)])
    return work_of(attend, [*qkv, -0.2 * decay.sigmoid(), beta.sigmoid()], train)


def gated_delta(*, exact: bool, per_channel: bool) -> Work:
    """Training. With `exact`, all channels decay alike."""
    *qkv, decay, beta = random(*4 * [(1, 1024, 16, 128)], (1, 1024, 16))
    gates = [-0.2 * decay[..., 0].sigmoid(), beta.sigmoid()]
    if per_channel:
        gates[0] = gates[0][..., None].expand_as(decay) if exact else -0.2 * decay.sigmoid()
    work = work_of(_our_delta, [*qkv, *gates], train=True)
    return lambda: work()[:3]


def decayed(*shape: int, exact: bool) -> Work:
    """Causal-linear with a log_decay of this shape, if there is one. A zero must change nothing."""
    attend = import_module("fast_transformers.functional").linear_attention
    decay = random(shape)[0].sigmoid() * (0.0 if exact else -0.2) if shape else None
    return work_of(partial(attend, causal=True, log_decay=decay), qkv_inputs())


def _full(name: str, operations: float, **options: Any) -> Row:
    ours = partial(module, "FullAttention", **options)
    return Row(name, ours, {"SDPA": partial(sdpa, **options)}, operations)


_LINEAR, _FULL, _LOCAL = (4 * L * H * E * keys for keys in (E, L, 128))
_TRAIN = 3.5  # A softmax's backward pass is five products to the forward's two.
_causal_linear = partial(module, "CausalLinearAttention", E, causal=True)
_local = partial(module, "LocalAttention", 128)

ROWS = [
    Row(
        "causal-linear",
        _causal_linear,
        {ORIGINAL: _causal_linear, "chunked PyTorch": chunked},
        _LINEAR,
    ),
    Row(
        "causal-linear, train",
        partial(_causal_linear, train=True),
        {
            ORIGINAL: partial(_causal_linear, train=True),
            "chunked PyTorch": partial(chunked, train=True),
        },
        3 * _LINEAR,
    ),
    shared("linear", partial(module, "LinearAttention", E), _LINEAR),
    _full("full", _FULL),
    _full("full causal", _FULL / 2, causal=True),
    _full("full causal, train", _TRAIN * _FULL / 2, causal=True, train=True),
    _full("the same, dropout 0.1", _TRAIN * _FULL / 2, causal=True, train=True, dropout=0.1),
    _full("full, bfloat16", _FULL, dtype=torch.bfloat16),
    Row("local, context 128", _local, {"FlexAttention": flex_local}, _LOCAL),
    shared("local, train", partial(_local, train=True), _TRAIN * _LOCAL),
    shared(
        "improved-clustered, 100",
        partial(module, "ImprovedClusteredAttention", 100, exact_length=128, topk=128),
    ),
    shared(
        "exact-topk, 32", partial(module, "ExactTopKAttention", 32, exact_length=256), _FULL / 2
    ),
    shared("reformer", partial(module, "ReformerAttention", exact_length=32)),
    Row("delta", partial(delta, _our_delta), {"transformers": partial(delta, _transformers_delta)}),
    Row(
        "delta, train",
        partial(delta, _our_delta, train=True),
        {"transformers": partial(delta, _transformers_delta, train=True)},
    ),
    Row(
        "delta with a decay per channel, train",
        partial(gated_delta, per_channel=True),
        {"ours, decay per head": partial(gated_delta, per_channel=False)},
    ),
    Row("decay per head", partial(decayed, 1, L, H), {"ours, no decay": decayed}, _LINEAR),
    Row("gate per channel", partial(decayed, 1, L, H, E), {"ours, no decay": decayed}, _LINEAR),
]
