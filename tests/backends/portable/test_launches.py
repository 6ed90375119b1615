"""What a GPU would be asked to do, seen on meta tensors, where reading a value raises."""

from collections import Counter
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from model_helpers import WIDTH, encoder
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fast_transformers import _operators, use_backend
from fast_transformers._support import boundaries
from fast_transformers.attention_registry import AttentionRegistry
from fast_transformers.functional import delta_attention, linear_attention, softmax_attention
from fast_transformers.masking import FullMask, LengthMask, TriangularCausalMask

TYPES = list(AttentionRegistry.keys)  # Before any test registers its own.
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "linalg_solve_triangular"}
meta = partial(torch.empty, device="meta", requires_grad=True)


@pytest.fixture(autouse=True)
def real_kernels(monkeypatch):
    """On the meta device an operator only makes empty results. This runs its arithmetic."""
    monkeypatch.setattr(_operators.operator, "ordinary", lambda *tensors: True)
    for call in vars(_operators).values():
        if isinstance(call, _operators.Operator):
            monkeypatch.setattr(
                call, "_run", lambda x, _, own=call: own._function("portable", x)(x)
            )


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.largest = Counter(), 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        results = operator(*arguments, **(keywords or {}))
        if not operator.is_view and operator is not torch.ops.aten._unsafe_view.default:
            self.counts[operator.overloadpacket.__name__] += 1
            sizes = (x.numel() for x in tree_leaves(results) if torch.is_tensor(x))
            self.largest = max(self.largest, *sizes, 0)
        return results


def train(work, length):
    q, k, v, per_channel = (meta(2, length, 16, 128, dtype=torch.bfloat16) for _ in range(4))
    per_head, packed = meta(2, length, 16), torch.arange(0, length + 1, 128)
    linear = partial(linear_attention, causal=True)
    one = q[:1], k[:1], v[:1]
    run = {
        "causal-linear": lambda: linear(q, k, v),
        "packed": lambda: linear(*one, cu_seqlens=packed),
        "decay per head": lambda: linear(q, k, v, log_decay=per_head),
        "gate per channel": lambda: linear(q, k, v, log_decay=per_channel),
        "delta": lambda: delta_attention(q, k, v, per_head, log_decay=per_head),
        "delta per channel": lambda: delta_attention(q, k, v, per_head, log_decay=per_channel),
        "packed delta": lambda: delta_attention(*one, per_head[:1], cu_seqlens=packed),
        "local": lambda: softmax_attention(q, k, v, window=(64, 63)),
        "packed softmax": lambda: softmax_attention(*one, causal=True, cu_seqlens=packed),
    }[work]
    with use_backend("portable"), Launches() as launches:
        run().sum().backward()
    return launches


@pytest.mark.parametrize(
    "work",
    [
        "causal-linear",
        "packed",
        "decay per head",
        "gate per channel",
        "delta",
        "delta per channel",
        "packed delta",
        "local",
        "packed softmax",
    ],
)
def test_a_long_training_call_takes_few_launches_and_linear_memory(work):
    launches = train(work, 16384)
    products = sum(launches.counts[name] for name in PRODUCTS)
    assert 0 < products <= 200
    assert launches.counts.total() <= 1000
    assert launches.largest <= 3 * (2 * 16384 * 16 * 128)


def masks_for(kind, form, length):
    """The attention mask and the padding."""
    causal = "causal" in kind or kind in ("retention", "gated-linear", "delta")
    if form == "lengths":
        padding = LengthMask(torch.empty(2, dtype=torch.int64, device="meta"), length)
        return TriangularCausalMask(length, "meta") if causal else None, padding
    dense = torch.empty(length, length, dtype=torch.bool, device="meta")
    # Whether aft-simple is causal depends on the values of a dense mask, so it has to read them.
    return None if kind == "aft-simple" else FullMask(dense), dense[:2]


@pytest.mark.filterwarnings("ignore:.*not strictly causal")
@pytest.mark.parametrize("form", ["lengths", "matrices"])
@pytest.mark.parametrize("kind", TYPES)
def test_no_type_reads_a_value(kind, form):
    length = 80
    options = {"clusters": 3, "topk": 4, "chunk_size": 4, "length_limit": 8, "bits": 8}
    options |= {"query_dimensions": 4, "max_sequence_length": length, "iterations": 2}
    name = "conditional-full:linear" if kind == "conditional-full" else kind
    model = encoder(name, n_layers=1, **options).to("meta").train()
    x = meta(2, length, WIDTH)
    model(x, *masks_for(kind, form, length)).sum().backward()
    assert x.grad.shape == x.shape


@pytest.fixture
def reads(monkeypatch):
    """Takes the CPU for a device, and counts the waits for it."""
    monkeypatch.setattr(boundaries, "_on_host", lambda x: False)
    spy = Mock(side_effect=torch.Tensor.tolist)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: spy(x))
    return spy


def test_cu_seqlens_is_read_once_until_it_is_refilled(reads):
    x, cu_seqlens = torch.randn(1, 9, 1, 4, requires_grad=True), torch.tensor([0, 4, 9])

    def two_layers(cu_seqlens):
        y = linear_attention(x, x, x, causal=True, cu_seqlens=cu_seqlens)
        return softmax_attention(y, y, y, cu_seqlens=cu_seqlens)

    with use_backend("portable"):
        before = two_layers(cu_seqlens)
        cu_seqlens[1] = 2
        gradient = torch.autograd.grad(before.sum(), x)
        assert reads.call_count == 1
        after = two_layers(cu_seqlens)
        assert reads.call_count == 2
        assert torch.equal(after, two_layers(torch.tensor([0, 2, 9])))
        expected = torch.autograd.grad(two_layers(torch.tensor([0, 4, 9])).sum(), x)
        torch.testing.assert_close(gradient, expected)
        cu_seqlens.data[1] = 3
        with pytest.raises(ValueError, match="cu_seqlens was refilled"):
            two_layers(cu_seqlens)


@torch.inference_mode()
def test_a_refill_under_inference_mode_is_seen(reads):
    cu_seqlens = torch.tensor([0, 4, 9])
    copy = boundaries.private_copy(cu_seqlens, cu_seqlens.device)
    cu_seqlens[1] = 2
    assert boundaries.host_values(boundaries.private_copy(copy, copy.device)) == [0, 4, 9]
    assert reads.call_count == 1
    assert boundaries.host_values(cu_seqlens) == [0, 2, 9]
