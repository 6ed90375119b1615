"""Huge sizes and strides, failed allocations, and tensors that are not what their memory says."""

import mmap
import subprocess
import sys
from functools import partial

import numpy as np
import oracles
import pytest
import torch
from backends.native.examples import OPERATORS, example
from backends.native.harness import BUILDS, running_on
from oracles import evaluate, random_qkv

from fast_transformers import use_backend
from fast_transformers.backends import native
from fast_transformers.functional import delta_attention, linear_attention, softmax_attention
from fast_transformers.functional.selection import hash_bits, top_keys

each_build = pytest.mark.parametrize("kernels", BUILDS, indirect=True)


def ones(*shape):
    return torch.ones(()).expand(shape)


def spread_out(x, axis):
    """A copy whose last entry along `axis` lies 2³¹ elements from the first, on untouched pages."""
    if x.shape[axis] == 1:
        return x
    strides = list(x.contiguous().stride())
    strides[axis] = 2**31 // (x.shape[axis] - 1) + x.numel()
    memory = mmap.mmap(-1, (2**31 + x.shape[axis] * x.numel()) * x.itemsize)
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, strides).copy_(x)


@each_build
@pytest.mark.parametrize("operator", OPERATORS)
def test_offsets_beyond_32_bits(operator, kernels):
    function, tensors = example(operator, 9, torch.bfloat16, batch=2)
    expected = evaluate(function, tensors)
    for axis in range(4):
        far = {name: spread_out(x, axis % x.dim()) for name, x in tensors.items()}
        torch.testing.assert_close(evaluate(function, far), expected)


@each_build
@pytest.mark.parametrize("length", [1, 70])
def test_the_last_positions_that_the_kernels_take(length, kernels):
    """With no key before it in its window, a query gives 0; with one, that key's value."""
    keys = ones(1, native.LONGEST, 1, 4)
    for offset, seen in (native.LONGEST - length, 1.0), (native.LONGEST + 3, 0.0):
        output = softmax_attention(ones(1, length, 1, 4), keys, keys, offset=offset, window=(3, 9))
        torch.testing.assert_close(output, torch.full_like(output, seen))


def test_more_positions_than_that_go_to_the_portable_back_end():
    q, keys = ones(1, 2, 1, 4), ones(1, 2**33, 1, 4)
    attend = partial(softmax_attention, q, keys, keys, offset=2**33 - 1, window=(0, 0))
    assert attend()[0, :, 0, 0].tolist() == [1, 0]
    with use_backend("native"), pytest.raises(RuntimeError, match="at most 2,147,482,624"):
        attend()


def test_a_huge_offset_less_a_huge_window_is_still_huge(kernels):
    inputs = random_qkv(1, 5, 5, 1, 1, 4, 4)
    assert not softmax_attention(**inputs, offset=2**70, window=(2**60, 0)).any()
    near = softmax_attention(**inputs, offset=2**70, window=(2**70 - 2, 0))
    assert torch.equal(near, softmax_attention(**inputs, offset=2, window=(0, 9)))


ATTENTIONS = {
    "softmax": softmax_attention,
    "linear": linear_attention,
    "delta": lambda q, k, v: delta_attention(q, k, v, ones(*k.shape[:3])),
}


@each_build
@pytest.mark.parametrize("attend", ATTENTIONS.values(), ids=ATTENTIONS)
def test_an_output_that_torch_cannot_allocate(attend, kernels):
    x = ones(2**25, 2**25, 1, 4)
    with pytest.raises(RuntimeError, match="allocate"):
        attend(x, x, x)


@each_build
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("width", [2**48, 2**60])
def test_working_memory_that_a_kernel_cannot_allocate(width, count, kernels, threads):
    """Expanded inputs and a narrow output cost torch nothing. Afterwards the kernels still work."""
    threads(count)
    wide, narrow = ones(1, 1, 4, width), ones(1, 1, 4, 1)
    failing = [partial(attend, wide, wide, narrow) for attend in ATTENTIONS.values()]
    failing += [partial(top_keys, wide, wide, 1), partial(hash_bits, wide, ones(1, width + 1))]
    for call in failing:
        with pytest.raises(MemoryError, match="working memory"):
            call()
    inputs = random_qkv(1, 70, 70, 4, 4, 16, 16)
    oracles.assert_matches(softmax_attention, oracles.softmax_attention, **inputs)


@pytest.mark.parametrize("attend", ATTENTIONS.values(), ids=ATTENTIONS)
def test_widths_at_the_end_of_64_bits(attend):
    wide = ones(1, 1, 1, 2**63 - 1)
    with use_backend("native"), pytest.raises((MemoryError, RuntimeError), match=r"alloc|overflow"):
        attend(wide, wide, ones(1, 1, 1, 1))


@pytest.mark.parametrize("attend", [softmax_attention, linear_attention])
def test_boundaries_refilled_before_the_backward_pass(attend, kernels):
    """Autograd cannot see a write through numpy, and the backward pass checks nothing."""
    q, k, v = random_qkv(1, 9, 9, 1, 1, 4, 4).values()
    buffer = np.array([0, 4, 9])
    total = attend(q.requires_grad_(), k, v, cu_seqlens=torch.from_numpy(buffer)).sum()
    (expected,) = torch.autograd.grad(total, q, retain_graph=True)
    buffer[1] = 7
    assert torch.equal(torch.autograd.grad(total, q)[0], expected)


def test_nan_in_padding_does_not_hide_a_growing_decay():
    log_decay, key_mask = torch.tensor([[[torch.nan], [100.0]]]), torch.tensor([[False, True]])
    with running_on(BUILDS[-1]), pytest.raises(ValueError, match="log_decay reaches 100"):
        inputs = random_qkv(1, 2, 2, 1, 1, 4, 4)
        linear_attention(**inputs, causal=True, log_decay=log_decay, key_mask=key_mask)


WITHOUT_MEMORY = """
import torch
from fast_transformers import use_backend
from fast_transformers.functional import linear_attention, softmax_attention

with use_backend("native"):
    for attend in softmax_attention, linear_attention:
        x = torch.randn(1, 9, 2, 8, requires_grad=True)
        attend(x, x, x).sgn().sum().backward()  # The gradient of sgn has a null pointer.
        assert not x.grad.any()
        assert not attend(x.detach(), x.detach(), torch._efficientzerotensor(x.shape)).any()
        for shape in (2**40, 0, 1, 1), (1, 0, 2**40, 1):
            x = torch.empty(shape, requires_grad=True)
            attend(x, x, x).sum().backward()
            assert x.grad.shape == shape
"""


def test_tensors_without_memory_in_a_fresh_process():
    """A failure here is a crash, or an endless loop over empty sequences."""
    subprocess.run([sys.executable, "-c", WITHOUT_MEMORY], check=True, timeout=60)
