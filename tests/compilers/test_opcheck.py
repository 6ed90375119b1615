"""Each operator's schema, fake form and autograd rule agree with what it really does.

The samples are the calls that the library makes, recorded as they reach torch's dispatcher.
"""

from collections import defaultdict

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fast_transformers.attention import ExactTopKAttention, ImprovedClusteredAttention
from fast_transformers.backends import native
from fast_transformers.backends.int8 import pack
from fast_transformers.feature_maps._history import not_recomputed
from fast_transformers.functional import (
    delta_attention,
    dense,
    int8,
    linear_attention,
    softmax_attention,
)
from fast_transformers.functional.convolution import short_convolution
from fast_transformers.functional.selective import selective_scan

NAMESPACE = "fast_transformers"
OPERATORS = sorted(
    name for name in torch._C._dispatch_get_all_op_names() if name.startswith(f"{NAMESPACE}::")
)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = defaultdict(list)

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == NAMESPACE:
            self.calls[operator.name()].append((operator, arguments))
        return operator(*arguments, **(keywords or {}))


def learnt(*shape, dtype=torch.float32):
    return torch.rand(shape, dtype=dtype, requires_grad=True)


def qkv(batch=2, dtype=torch.float32):
    """Grouped heads, unequal widths and strides that are not contiguous."""
    sizes = (4, 6), (2, 6), (2, 3)
    return [learnt(batch, heads, 7, width, dtype=dtype).transpose(1, 2) for heads, width in sizes]


def uses():
    real, packed = torch.rand(2, 7) > 0.3, torch.tensor([0, 3, 7])
    yield softmax_attention(*qkv(), window=(2, 1), key_mask=real, mask=learnt(7, 7), dropout=0.2)
    yield softmax_attention(*qkv(1, torch.bfloat16), causal=True, cu_seqlens=packed)
    yield linear_attention(*qkv(dtype=torch.bfloat16), key_mask=real)
    state = learnt(2, 2, 6, 3), learnt(2, 2, 6)
    yield linear_attention(
        *qkv(), causal=True, log_decay=-learnt(2, 7, 2, 6), state=state, return_state=True
    )
    gates = {"beta": learnt(1, 7, 2), "log_decay": -learnt(1, 7, 2)}
    yield delta_attention(*qkv(1), **gates, normalize_qk=True, cu_seqlens=packed, return_state=True)
    x, taps = learnt(2, 5, 7, dtype=torch.bfloat16).mT, learnt(5, 4)
    yield short_convolution(x, taps, learnt(5), key_mask=real, state=x[:, :3], return_state=True)
    wide = learnt(2, 64, 512)
    yield dense.linear(wide, learnt(256, 512), learnt(256))
    yield dense.linear(wide, learnt(512, 512), addend=wide), dense.gated(wide, 2 * wide, "silu")
    yield dense.layer_norm(wide, [512], learnt(512), learnt(512))
    yield dense.activate(wide, "gelu"), dense.activate(wide, "none", 0.5, wide)
    yield selective_scan(*learnt(2, 1, 5, 3), -learnt(3, 2), *learnt(2, 1, 5, 2), learnt(1, 3, 2))
    yield softmax_attention(*qkv(), causal=True, blocks=(2, 2))
    yield int8.linear(learnt(2, 5), pack(torch.rand(3, 5)), learnt(3), (3, 5))
    yield int8.adapted(learnt(2, 5), pack(torch.rand(3, 5)), None, learnt(4, 5), learnt(3, 4), 2.0)
    yield not_recomputed(torch.rand(2)) * learnt(2)
    yield ExactTopKAttention(3)(*qkv(), key_lengths=real)
    yield ImprovedClusteredAttention(2, iterations=3, topk=3)(*qkv(), None, real, real)


def test_the_operators_are_found():
    assert {f"{NAMESPACE}::softmax", f"{NAMESPACE}::scan_backward"} < set(OPERATORS)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.slow
def test_opcheck(name, backend, monkeypatch):
    monkeypatch.setattr(native, "outruns_torch", lambda *_: True)
    with Recorder() as recorder:
        for results in uses():
            sum(x.sum() for x in tree_leaves(results)).backward()
    assert recorder.calls[name], f"Add a use of {name} to uses()."
    # A backward operator is never differentiated: create_graph=True takes the portable form.
    differentiable = f"{name}_backward" in OPERATORS
    for operator, arguments in recorder.calls[name]:
        arguments = tree_map_only(
            torch.Tensor,
            lambda x: x.detach().requires_grad_(differentiable and x.is_floating_point()),
            arguments,
        )
        torch.library.opcheck(operator, arguments)
