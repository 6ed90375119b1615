"""Retention, gated-linear and delta attention, against float64 loops."""

import pytest
import torch
from torch.nn.functional import elu
from torch.testing import assert_close

from fast_transformers.attention import DeltaAttention, GatedLinearAttention, RetentionAttention
from fast_transformers.masking import LengthMask

N, L, H, E, D, WIDTH = 2, 7, 3, 4, 5, 6


def decayed_linear(q, k, v, decay):
    q, k = elu(q) + 1, elu(k) + 1
    sums, norms, outputs = 0, 0, []
    for t in range(L):
        sums = decay[:, t, :, :, None] * sums + k[:, t, :, :, None] * v[:, t, :, None]
        norms = decay[:, t] * norms + k[:, t]
        total = (q[:, t] * norms).sum(-1, keepdim=True) + 1e-6
        outputs.append((q[:, t, :, :, None] * sums).sum(2) / total)
    return torch.stack(outputs, 1)


def retention(attention, q, k, v, x):
    decay = torch.tensor([31 / 32, 63 / 64, 127 / 128], dtype=torch.float64)
    return decayed_linear(q, k, v, decay[:, None].expand(N, L, H, E))


def gated_linear(attention, q, k, v, x):
    decay = attention.gate_up(attention.gate_down(x)).sigmoid() ** (1 / 16)
    return decayed_linear(q, k, v, decay.view(N, L, H, E))


def delta(attention, q, k, v, x):
    q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
    beta, decay = attention.beta_projection(x).sigmoid(), attention.decay_projection(x).sigmoid()
    memory, outputs = q.new_zeros(N, H, E, D), []
    for t in range(L):
        memory = decay[:, t, :, None, None] * memory
        error = v[:, t] - (k[:, t, :, :, None] * memory).sum(2)
        memory = memory + beta[:, t, :, None, None] * k[:, t, :, :, None] * error[:, :, None]
        outputs.append((q[:, t, :, :, None] * memory).sum(2) / E**0.5)
    return torch.stack(outputs, 1)


GATED = [lambda: GatedLinearAttention(WIDTH, H, E), lambda: DeltaAttention(WIDTH, H)]


def inputs():
    shapes = (N, L, H, E), (N, L, H, E), (N, L, H, D), (N, L, WIDTH)
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


@pytest.mark.parametrize(
    ("make", "loop"), [(RetentionAttention, retention), (GATED[0], gated_linear), (GATED[1], delta)]
)
def test_outputs_and_gradients_match_a_loop(make, loop):
    attention = make().double()
    q, k, v, x = (tensor.requires_grad_() for tensor in inputs())
    got, expected = attention(q, k, v, inputs=x), loop(attention, q, k, v, x)
    assert_close(got, expected)
    wrt = [q, k, v, *([x] if attention.needs_input else []), *attention.parameters()]
    cotangent = torch.randn_like(got)
    assert_close(*(torch.autograd.grad(y, wrt, cotangent) for y in (got, expected)))


@pytest.mark.parametrize("make", GATED)
def test_nan_in_padded_inputs_does_not_reach_the_gates(make):
    attention, (q, k, v, x) = make().double(), inputs()
    k[1, 3:] = v[1, 3:] = x[1, 3:] = torch.nan
    attention(q, k, v, key_lengths=LengthMask([L, 3]), inputs=x).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in attention.parameters())


@pytest.mark.parametrize("make", GATED)
def test_gates_explain_what_they_need(make):
    attention, (q, k, v, x) = make().double(), inputs()
    with pytest.raises(ValueError, match="inputs="):
        attention(q, k, v)
    with pytest.raises(ValueError, match="one row of model_dimensions for each key"):
        attention(q, k, v, inputs=x[:, :2])
    with pytest.raises(ValueError, match="n_kv_heads"):
        attention(q, k[:, :, :1], v[:, :, :1], inputs=x)
