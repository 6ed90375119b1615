import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fast_transformers import attention
from fast_transformers.masking import LengthMask, TriangularCausalMask

pytestmark = pytest.mark.filterwarnings("ignore:.*not strictly causal")
LENGTH = 2048


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(results) if torch.is_tensor(x)]
        self.elements = max([self.elements, *sizes])
        return results


def largest_tensor(module, length, width, causal):
    """The most elements in any tensor of a forward and backward pass."""
    x = torch.randn(1, length, 1, width, requires_grad=True)
    mask, lengths = (
        TriangularCausalMask(length) if causal else None,
        LengthMask([length - 5], length),
    )
    with LargestTensor() as largest:
        module(x, x, x, mask, lengths, lengths).sum().backward()
    assert largest.elements >= x.numel()
    return largest.elements


@pytest.mark.parametrize(
    ("module", "causal"),
    [
        (attention.ExactTopKAttention(4), True),
        (attention.ClusteredAttention(4), False),
        (attention.ImprovedClusteredAttention(4, topk=4), False),
        (attention.ImprovedClusteredCausalAttention(4, topk=4), True),
        (attention.ReformerAttention(4, rounds=1), True),
        (attention.AFTSimpleAttention(), True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_nothing_is_quadratic(module, causal):
    assert largest_tensor(module, LENGTH, 2, causal) < LENGTH**2


@pytest.mark.parametrize("legacy", [False, True])
def test_aft_full_holds_no_matrix_per_channel(legacy):
    module = attention.AFTFullAttention(256, 2, aft_legacy=legacy)
    assert largest_tensor(module, 256, 64, causal=True) < 256**2 * 64
