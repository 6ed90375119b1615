"""The original's low-level functions, given odd tensors and wrong ones.

Their arithmetic is tested in tests/low_level, on plain tensors. Here those give the right result.
"""

import pytest
import torch
from backends.native.drawing import Drawer, percent_of_calls
from backends.native.harness import KERNELS, guarded, running_on
from hypothesis import given
from hypothesis import strategies as st
from oracles import leaves

from fast_transformers import aggregate, causal_product, hashing, local_product, sparse_product
from fast_transformers.clustering.hamming import cluster

# Each argument: its name, one letter per axis, and for integers the size that bounds them.
FUNCTIONS = [
    (causal_product.causal_dot_product, "Q:NHLE K:NHLE V:NHLD"),
    (lambda *x: local_product.local_dot_product(*x, 4), "Q:NHLE K:NHSE mask:LS key_lengths:N<S"),
    (local_product.local_weighted_average, "A:NHLk V:NHSD"),
    (sparse_product.sparse_dot_product, "Q:NHLE K:NHSE topk:NHLk<S"),
    (sparse_product.sparse_weighted_average, "W:NHLk V:NHSD topk:NHLk<S"),
    (
        lambda *x: sparse_product.clustered_sparse_dot_product(*x, None, None),
        "Q:NHLE K:NHSE topk:NHCk<S groups:NHL<C",
    ),
    (
        lambda *x: sparse_product.clustered_sparse_weighted_average(*x, None),
        "W:NHLk V:NHSD topk:NHCk<S groups:NHL<C",
    ),
    (aggregate.aggregate, "X:NHLE G:NHL<C F:NHC"),
    (aggregate.broadcast, "Y:NHCE G:NHL<C F:NHC"),
    (hashing.compute_hashes, "X:LE A:kW"),
    (lambda *x: cluster(*x, clusters=3, iterations=3, bits=6), "hashes:NHL<S lengths:N<L"),
]


def draw_call(d, smallest):
    """Small whole numbers, so that every order of summation gives the same bits."""
    function, signature = d.one_of(*FUNCTIONS)
    sizes = {axis: d.one_of(2, 3, 1, smallest) for axis in "NH"}
    sizes |= {axis: d.one_of(5, 17, 70, 1, smallest) for axis in "LED"}
    sizes |= {axis: d.one_of(5, 33, 1) for axis in "SCk"} | {"W": sizes["E"] + 1}
    arguments = {}
    for word in signature.split():
        name, axes, *bound = word.replace("<", ":").split(":")
        shape = [sizes[axis] for axis in axes]
        if bound:
            arguments[name] = d.laid_out(torch.randint(max(sizes[bound[0]], 1), shape))
        else:
            arguments[name] = d.laid_out(torch.randint(-3, 4, shape).float())
    return function, arguments


def results_and_gradients(function, tensors):
    tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    torch.manual_seed(0)
    results = leaves(function(*tensors))
    if not results[0].requires_grad:
        return results
    inputs = [x for x in tensors if x.requires_grad]
    return [*results, *torch.autograd.grad(results[0].sum(), inputs, materialize_grads=True)]


@percent_of_calls(5)
@given(st.data())
def test_strides_negative_bits_and_empty_axes_change_nothing(data):
    d = Drawer(data.draw)
    function, arguments = draw_call(d, smallest=0)
    with running_on("portable"):
        expected = results_and_gradients(function, [x.contiguous() for x in arguments.values()])
    odd = [torch._neg_view(-x) if d.rarely() else x for x in arguments.values()]
    for kernels in KERNELS:
        with running_on(kernels), guarded():
            found = results_and_gradients(function, odd)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@percent_of_calls(6)
@given(st.data())
def test_a_wrong_tensor_is_refused(data):
    d = Drawer(data.draw)
    function, arguments = draw_call(d, smallest=1)
    name = d.one_of(*list(arguments)[1:])  # The first sets the sizes and the device.
    x = arguments[name]
    faults = [
        x[None],
        x.new_zeros(()),
        x.new_zeros(()).expand(2**33, *x.shape[1:]),
        x.long() if x.is_floating_point() else x.float(),
        x.to(torch.complex64),
        x.to("meta"),
        x.tolist(),
    ]
    if name in ("topk", "lengths", "key_lengths"):
        faults += [torch.full_like(x, value) for value in (-1, 71, 2**32, -(2**63))]
    arguments[name] = faults[d.one_of(*range(len(faults)))]
    refusal = pytest.raises((TypeError, ValueError), match=rf"\b{name}\b")
    with running_on(KERNELS[-1]), guarded() as ran, refusal:
        function(*arguments.values())
    assert not ran
