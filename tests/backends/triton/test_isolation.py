import pytest
import torch
from backends.native import isolation
from backends.triton.cases import swept

rules = pytest.mark.parametrize("rule", swept(isolation.RULES, "window with dropout"))


@rules
def test_samples(device, rule):
    isolation.check_samples(rule, 3, torch.float32, [torch.nan], device)


@rules
def test_packed_sequences(device, rule):
    isolation.check_packing(rule, [2, 33, 1], torch.float16, [torch.nan], device)


@pytest.mark.parametrize("rule", swept(isolation.RULES, "window with dropout", "causal"))
def test_padding(device, rule):
    isolation.check_padding(rule, 9, torch.float16, [torch.nan], device)
