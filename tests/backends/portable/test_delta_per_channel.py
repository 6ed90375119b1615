"""The delta rule with a decay per key channel."""

import oracles
import pytest
import torch

from fast_transformers import use_backend
from fast_transformers.functional import delta_attention


@pytest.mark.parametrize("strength", [-0.1, -20.0, -torch.inf])
def test_against_the_oracle(strength):
    log_decay = -torch.rand(1, 70, 2, 8) * 0.3
    with use_backend("portable"):
        oracles.assert_matches(
            delta_attention,
            oracles.delta_attention,
            **oracles.random_qkv(1, 70, 70, 4, 2, 8, 5),
            beta=torch.rand(1, 70, 2),
            log_decay=log_decay.masked_fill(torch.rand_like(log_decay) < 0.3, strength),
            key_mask=torch.rand(1, 70) < 0.9,
            cu_seqlens=torch.tensor([0, 3, 70]),
            state=torch.randn(2, 2, 8, 5),
            normalize_qk=True,
            return_state=True,
        )
