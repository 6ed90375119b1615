"""Mamba's scan against the obvious loop in float64."""

import pytest
import torch
from torch.testing import assert_close

from fast_transformers.functional.selective import selective_scan


def looped(x, step, rates, b, c, h, starts):
    rows = []
    for t in range(x.shape[1]):
        kept = (step[:, t, :, None] * rates).exp() * h * ~starts[:, t, None, None]
        h = kept + (step * x)[:, t, :, None] * b[:, t, None]
        rows.append((h * c[:, t, None]).sum(2))
    return torch.stack(rows, 1), h


@pytest.mark.parametrize(
    ("length", "channels", "entries"), [(1, 3, 1), (37, 150, 5), (16, 128, 16)]
)
def test_results_and_gradients(kernels, length, channels, entries):
    x, step = torch.randn(2, channels, length).mT, torch.rand(2, length, channels)
    rates, state = -3 * torch.rand(channels, entries), torch.randn(2, channels, entries)
    inputs, starts = (
        [x, step, rates, *torch.randn(2, 2, length, entries), state],
        step[..., 0] < 0.1,
    )
    found = []
    for scan, dtype in (selective_scan, torch.float32), (looped, torch.float64):
        given = [t.to(dtype).detach().requires_grad_() for t in inputs]
        y, last = scan(*given, starts)
        found.append([y, last, *torch.autograd.grad(y.sin().sum() + last.cos().sum(), given)])
    for got, exact in zip(*found, strict=True):
        assert (got - exact).abs().max() <= 2e-5 * exact.abs().max()


def test_nothing_crosses_a_start_and_no_tokens_keep_the_state(kernels):
    x, starts = torch.ones(1, 4, 2), torch.tensor([[False, False, True, False]])
    x[0, 0] = torch.nan
    step, rates, state = torch.ones(1, 4, 2), -torch.ones(2, 2), torch.randn(1, 2, 2)
    assert selective_scan(x, step, rates, step, step, None, starts)[0][:, 2:].isfinite().all()
    none = step[:, :0]
    assert_close(selective_scan(none, none, rates, none, none, state)[1], state)
    with pytest.raises(ValueError, match="rates must have shape"):
        selective_scan(x, step, rates[:1], step, step)
