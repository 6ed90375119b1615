import pytest
import torch
from backends.native import edges
from backends.triton.cases import swept
from backends.triton.test_hardware import bfloat16_on


@pytest.mark.parametrize("scale", swept(edges.SCALES, 0.0, -1e30))
def test_any_scale(device, scale):
    edges.check_scale(scale, 9, torch.float32, device)


@pytest.mark.parametrize("dtype", swept([torch.bfloat16, torch.float16], torch.bfloat16), ids=str)
@pytest.mark.parametrize("rule", swept(["softmax", "global", "causal"], "softmax", "causal"))
def test_half_precision_gradients_under_offsets(device, rule, dtype):
    with bfloat16_on(device):
        edges.check_offsets(rule, dtype, device)
