"""The short convolution on every back end, against a float64 loop."""

import random
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
from backends.native.harness import BUILDS, guarded, running_on
from torch.testing import assert_close

from fast_transformers.functional.convolution import short_convolution


def loop(x, weight, bias, state, *, silu, key_mask, cu_seqlens):
    """y and the final state, from the list of each sequence's real tokens."""
    (batch, length, channels), size = x.shape, weight.shape[1]
    y, states = x.new_zeros(x.shape), []
    for n in range(batch):
        for start, stop in pairwise([0, length] if cu_seqlens is None else cu_seqlens.tolist()):
            real = [t for t in range(start, stop) if key_mask is None or key_mask[n, t]]
            past = x.new_zeros(size - 1, channels) if state is None else state[n]
            seen = torch.cat([past, x[n, real]])
            sums = sum(weight[:, j] * seen[j : j + len(real)] for j in range(size))
            sums = sums if bias is None else sums + bias
            y[n, real] = sums * sums.sigmoid() if silu else sums
        states.append(seen[len(real) :])
    return y, torch.stack(states)


def draw(seed, dtype=torch.float32):
    """Sizes on both sides of a vector and of a kernel's pieces; strided tensors; NaN in padding."""
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    packed, size = pick([False, False, True]), pick([1, 2, 4, 4, 7])
    batch, length = 1 if packed else pick([1, 3]), pick([0, 1, 2, 9, 257, 258, 800])
    channels = pick([1, 16, 37] if length > 300 else [5, 64, 531])
    x = torch.randn(batch, length, 2 * channels).to(dtype)
    x = pick([x[..., :channels], x[..., ::2]])
    key_mask = pick([None, *(torch.rand(batch, length) < share for share in (0.003, 0.7, 0.95))])
    if key_mask is not None:
        x[~key_mask] = torch.nan
    cuts = sorted(pick([pick(range(length + 1)), min(pick([255, 256]), length)]) for _ in range(5))
    weight = (torch.randn(channels, size) / 2).to(pick([dtype, torch.float32]))
    bias = pick([None, torch.randn(channels).to(weight.dtype)])
    state = None if packed else pick([None, torch.randn(batch, channels, size - 1).to(dtype).mT])
    cu_seqlens = torch.tensor([0, *cuts, length]) if packed else None
    options = {"silu": pick([True, False]), "key_mask": key_mask, "cu_seqlens": cu_seqlens}
    return (x, weight, bias, state), options


def convolve(x, weight, bias, state, **options):
    if options["cu_seqlens"] is not None:
        return [short_convolution(x, weight, bias, **options)]
    return short_convolution(x, weight, bias, state=state, return_state=True, **options)


def with_gradients(function, tensors, options):
    tensors = [None if x is None else x.detach().requires_grad_() for x in tensors]
    results = function(*tensors, **options)[: 2 if options["cu_seqlens"] is None else 1]
    # Eighths, which every dtype holds exactly.
    loss = sum((y * (torch.arange(y.numel()).view(y.shape) % 13 - 6) / 8).sum() for y in results)
    given = [x for x in tensors if x is not None]
    return [*results, *torch.autograd.grad(loss, given, materialize_grads=True)]


@pytest.mark.parametrize(
    ("dtype", "seeds"),
    [(torch.float32, range(60)), (torch.bfloat16, range(60, 72)), (torch.float16, range(72, 84))],
)
def test_results_and_gradients_equal_a_loop(kernels, dtype, seeds):
    for seed in seeds:
        tensors, options = draw(seed, dtype)
        with nullcontext() if kernels == "portable" else guarded() as ran:
            found = with_gradients(convolve, tensors, options)
        assert kernels == "portable" or ran == ["convolution", "convolution_backward"]
        assert found[0].dtype == dtype
        exact = with_gradients(loop, [None if x is None else x.double() for x in tensors], options)
        for ours, theirs in zip(found, exact, strict=True):
            largest = max(theirs.abs().max().item(), 1) if theirs.numel() else 1
            bound = largest * max(2 * torch.finfo(dtype).eps, 1e-5)
            assert_close(ours.double(), theirs, atol=bound, rtol=0, msg=f"seed {seed}")


def test_steps_equal_the_whole_sequence(kernels):
    x, weight, state, outputs = torch.randn(2, 6, 20), torch.randn(20, 4), None, []
    for token in x.split(1, 1):
        y, state = short_convolution(token, weight, silu=True, state=state, return_state=True)
        outputs.append(y)
    assert_close(torch.cat(outputs, 1), short_convolution(x, weight, silu=True))
    assert torch.equal(state, x[:, 3:])


def test_nan_stays_in_its_packed_sequence(kernels):
    x, weight = torch.randn(1, 9, 3), torch.randn(3, 4)
    options = {"silu": True, "key_mask": None, "cu_seqlens": torch.tensor([0, 3, 5, 9])}
    x[0, 3:5] = torch.nan
    for found in with_gradients(convolve, (x, weight, None, None), options)[:2]:
        assert found[0].isnan().any(1).nonzero().flatten().tolist() == [3, 4]


def test_threads_change_no_bit():
    tensors = torch.randn(2, 600, 40), torch.randn(40, 4), torch.randn(40), torch.randn(2, 3, 40)
    options = {"silu": True, "key_mask": torch.rand(2, 600) > 0.2, "cu_seqlens": None}
    runs = []
    for threads in 1, 3:
        with running_on(BUILDS[-1], threads):
            runs.append(with_gradients(convolve, tensors, options))
    assert_close(*runs, atol=0, rtol=0)


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (2, 5, 0)])
def test_empty_tensors_give_zero_gradients(shape, backend):
    weight = torch.randn(shape[2], 4, requires_grad=True)
    y, state = short_convolution(torch.randn(shape), weight, return_state=True)
    assert (y.shape, state.shape) == (shape, (shape[0], 3, shape[2]))
    assert not torch.autograd.grad(y.sum(), weight)[0].any()


def test_second_derivatives():
    real = torch.tensor([[True, False, True, True]])
    tensors = [torch.randn(size).double().requires_grad_() for size in [(1, 4, 2), (2, 3), (2,)]]
    assert torch.autograd.gradgradcheck(
        lambda *given: short_convolution(*given, silu=True, key_mask=real), tensors
    )


def test_a_float64_weight_serves_float32_inputs(backend):
    x, weight, bias = torch.randn(2, 5, 3), torch.randn(3, 2), torch.randn(3)
    expected = short_convolution(x, weight, bias)
    assert_close(short_convolution(x, weight.double(), bias.double()), expected)


@pytest.mark.parametrize(
    "wrong",
    [
        {"x": torch.zeros(5, 3)},
        {"x": torch.zeros(1, 5, 3).long()},
        {"weight": torch.zeros(3, 1, 4)},
        {"weight": torch.zeros(4, 3)},
        {"weight": torch.zeros(3, 0)},
        {"weight": torch.zeros(3, 4, device="meta")},
        {"bias": torch.zeros(1)},
        {"state": torch.zeros(1, 4, 3)},
        {"key_mask": torch.ones(1, 4).bool()},
        {"key_mask": torch.ones(1, 5)},
        {"cu_seqlens": torch.tensor([0, 9])},
        {"cu_seqlens": torch.tensor([0, 4, 2, 5])},
        {"cu_seqlens": torch.tensor([0, 5]), "return_state": True},
        {"silu": "no"},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_bad_arguments_are_named(wrong):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(wrong))} "):
        short_convolution(**{"x": torch.zeros(1, 5, 3), "weight": torch.zeros(3, 4)} | wrong)
