"""Generation without end: the state neither grows nor drifts."""

from pathlib import Path

import pytest
import torch
from torch.nn.functional import elu

from fast_transformers import use_backend
from fast_transformers.recurrent.attention import RecurrentLinearAttention

STEPS, WARM_UP, WIDTH = 100_000, 10_000, 16
STATUS = Path("/proc/self/status")


def resident_kilobytes():
    return int(STATUS.read_text().partition("VmRSS:")[2].split()[0])


@pytest.mark.slow
@pytest.mark.skipif(not STATUS.exists(), reason="reads its memory use from /proc")
def test_a_hundred_thousand_bfloat16_steps():
    q, k = torch.randn(2, STEPS, 1, 2, WIDTH).bfloat16()
    # The values drift, so that a state which has stopped absorbing them is far off.
    v = (torch.randn(q.shape) + torch.linspace(1, 3, STEPS).view(-1, 1, 1, 1)).bfloat16()
    attention, state, outputs = RecurrentLinearAttention(WIDTH), None, torch.ones_like(v)
    with use_backend("native"), torch.no_grad():
        for t in range(STEPS):
            if t == WARM_UP:
                before = resident_kilobytes()
            outputs[t], state = attention(q[t], k[t], v[t], state)
    assert resident_kilobytes() - before < 1024  # 12 bytes a step.

    queries, keys = elu(q.double()) + 1, elu(k.double()) + 1
    memory, key_sum = 0, 0
    for stop in range(1000, STEPS + 1, 1000):
        span = slice(stop - 1000, stop)
        memory += torch.einsum("tnhe,tnhd->nhed", keys[span], v[span].double())
        key_sum += keys[span].sum(0)
        query = queries[stop - 1]
        expected = torch.einsum("nhe,nhed->nhd", query, memory)
        expected /= (query * key_sum).sum(2, keepdim=True)
        # One rounding of the output, and none that has piled up.
        torch.testing.assert_close(outputs[stop - 1].double(), expected, rtol=2**-7, atol=0)
    # Float32 rounding errors add up like a random walk: √STEPS · 2⁻²⁴ is 2e-5.
    for found, exact in zip(state, (memory, key_sum), strict=True):
        torch.testing.assert_close(found.double(), exact, rtol=1e-4, atol=0)
