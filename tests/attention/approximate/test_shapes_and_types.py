from functools import partial

import pytest
import torch
from approximate_helpers import ragged, random_qkv, seeded_call

from fast_transformers import attention
from fast_transformers.masking import TriangularCausalMask

pytestmark = pytest.mark.filterwarnings("ignore:.*not strictly causal")
CASES = {
    "exact-topk": (partial(attention.ExactTopKAttention, 3), False),
    "clustered": (partial(attention.ClusteredAttention, 2), False),
    "improved": (partial(attention.ImprovedClusteredAttention, 2, topk=3), False),
    "causal-improved": (partial(attention.ImprovedClusteredCausalAttention, 2, topk=3), True),
    "reformer": (partial(attention.ReformerAttention, 2, rounds=2), False),
    "aft-full": (partial(attention.AFTFullAttention, 8, 2), True),
    "aft-full-legacy": (partial(attention.AFTFullAttention, 8, 2, aft_legacy=True), False),
    "aft-simple": (attention.AFTSimpleAttention, False),
    "aft-simple-causal": (attention.AFTSimpleAttention, True),
}


@pytest.fixture(params=CASES)
def case(request):
    """An attention, and its mask for a given length."""
    build, causal = CASES[request.param]
    return build().eval(), lambda length: TriangularCausalMask(length) if causal else None


@pytest.mark.parametrize(("batch", "length", "keys"), [(0, 4, 4), (3, 0, 0), (3, 0, 4), (3, 4, 0)])
def test_empty_sizes(case, batch, length, keys):
    module, mask = case
    keys = length if isinstance(module, attention.ReformerAttention) else keys
    q, k, v = (x[:batch] for x in random_qkv(length, keys, width=3))
    y = module(q, k, v, mask(length) if length == keys else None)
    assert y.shape == q.shape
    assert keys or not y.any()
    assert torch.autograd.grad(y.sum(), v)[0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(case, dtype, autocast):
    module, mask = case
    real, rounded = ragged(7), [x.to(dtype) for x in random_qkv(7, 7, width=3)]
    wide = [x.float() for x in rounded]
    expected = seeded_call(module, *wide, mask(7), real, real)
    with torch.autocast("cpu", dtype, enabled=autocast):
        y = seeded_call(module, *(wide if autocast else rounded), mask(7), real, real)
    assert y.dtype == dtype
    torch.testing.assert_close(y.float(), expected, rtol=0, atol=4 * torch.finfo(dtype).eps)
    assert torch.autograd.grad(y.sum(), rounded[0])[0].isfinite().all()


def test_second_derivatives(case):
    module, mask = case
    real = ragged(7)

    def call(q, k, v):
        with torch.random.fork_rng():
            return seeded_call(module, q, k, v, mask(7), real, real)

    inputs = random_qkv(7, 7, width=3, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_exports(case):
    module, mask = case

    class Masked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = module

        def forward(self, q, k, v):
            return self.inner(q, k, v, mask(7))

    inputs = tuple(x.detach() for x in random_qkv(7, 7, width=3))
    outputs = []
    for model in torch.export.export(Masked(), inputs).module(), Masked():
        torch.manual_seed(1)
        outputs.append(model(*inputs))
    torch.testing.assert_close(*outputs)
