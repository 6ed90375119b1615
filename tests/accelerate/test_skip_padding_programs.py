"""Small programs, drawn from many of torch's operations, agree with and without skip_padding."""

import copy
import random
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fast_transformers import accelerate

pytestmark = pytest.mark.usefixtures("any_padding", "any_size")


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Identity(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: gradient.flip(0))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


class HalvedInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        x.mul_(0.5)
        return x

    backward = staticmethod(lambda ctx, gradient: 3 * gradient)


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


def merged(y):
    return y.transpose(1, 2).flatten(2)


def fused(m, x, y, mask=None, **options):
    return merged(F.scaled_dot_product_attention(heads(x), heads(y), heads(y), mask, **options))


def by_hand(x, y, hide):
    return merged(hide(heads(x) @ heads(y).mT).softmax(-1) @ heads(y))


def by_bmm(m, x, y):
    q, k = (heads(z).flatten(0, 1) for z in (x, y))
    scores = torch.bmm(q, k.mT).view(len(x), 2, x.shape[1], -1)
    scores += m.added
    return merged(torch.bmm(scores.flatten(0, 1).softmax(-1), k).unflatten(0, (-1, 2)))


def changed(x, change):
    change(x)
    return x


def with_reused_operand(m, x, y):
    shift = m.table.clone()
    result = x + shift
    shift.data.mul_(3)
    return result + shift


def without_gradient(x):
    with torch.no_grad():
        return x.mul_(2)


# Each takes the model and two sequences (N, L, E), and gives a sequence.
ROWWISE = [
    lambda m, x, y: m.dense(x),
    lambda m, x, y: F.linear(x, m.matrix) + y,
    lambda m, x, y: x @ m.matrix,
    lambda m, x, y: m.dense(x.flatten(0, 1)).view_as(y),
    lambda m, x, y: m.dense(x.transpose(0, 1)).transpose(0, 1),
    lambda m, x, y: m.norm(x + y),
    lambda m, x, y: F.rms_norm(x, x.shape[-1:], eps=1e-6) * m.gate,
    lambda m, x, y: x * y.sigmoid() - m.table,
    lambda m, x, y: F.gelu(x) / (1 + y.square()),
    lambda m, x, y: torch.where(x > y, x, 0.1 * y),
    lambda m, x, y: torch.max(x, y).clamp(-50, 50),
    lambda m, x, y: x.softmax(-1) + y.log_softmax(2),
    lambda m, x, y: (x - x.mean(-1, keepdim=True)) * y.var(2)[..., None].add(1).rsqrt(),
    lambda m, x, y: F.normalize(x, dim=-1) + y.norm(dim=2, keepdim=True),
    lambda m, x, y: x.cumsum(-1) + y.sort().values + x.topk(1)[0],
    lambda m, x, y: torch.cat([-x.chunk(2, -1)[1], y.chunk(2, -1)[0]], -1),
    lambda m, x, y: torch.stack([x[..., 1::2], y[..., ::2]], -1).flatten(2),
    lambda m, x, y: torch.stack([x, y]).amax(0),
    lambda m, x, y: x.permute(2, 0, 1).contiguous().sum(0).unsqueeze(-1) + y,
    lambda m, x, y: F.glu(x.repeat(1, 1, 2)),
    lambda m, x, y: x.detach() + y.clone().double().type_as(x).round() * 0,
    lambda m, x, y: x * m.real[..., None],
    lambda m, x, y: x.masked_fill(~m.real[..., None], 2.0),
    lambda m, x, y: x + y.new_ones(y.shape) * torch.zeros_like(y),
    lambda m, x, y: fused(m, x, y, m.real[:, None, None]),
    lambda m, x, y: fused(m, x, y, m.added + m.bias),
    lambda m, x, y: fused(m, m.other, y, m.added) + x,
    lambda m, x, y: fused(m, x, m.other),
    lambda m, x, y: by_hand(x, y, lambda s: s + m.bias + m.added),
    lambda m, x, y: by_hand(x, y, lambda s: s.masked_fill(~m.real[:, None, None], -torch.inf)),
    by_bmm,
    with_reused_operand,
    lambda m, x, y: x.add_(y.tanh()),
    lambda m, x, y: F.relu(m.dense(x), inplace=True),
]
MIXING = [
    lambda m, x, y: changed(x, lambda x: x.transpose(0, 1).contiguous().relu_()),
    lambda m, x, y: x.flip(1),
    lambda m, x, y: x.roll(1, 0) + y,
    lambda m, x, y: x.cumsum(1),
    lambda m, x, y: x.softmax(1),
    lambda m, x, y: x - y.mean((0, 1)),
    lambda m, x, y: x - y.amax(1, keepdim=True),
    lambda m, x, y: x / (1 + y.abs().max()),
    lambda m, x, y: x + y[:, :1] + y[:, -1:],
    lambda m, x, y: x + y.transpose(0, 1).reshape(y.shape),
    lambda m, x, y: x + y.mT.reshape(y.shape),
    lambda m, x, y: torch.cat([x[:, 1:], y[:, :1]], 1),
    lambda m, x, y: F.layer_norm(x, x.shape[1:]),
    lambda m, x, y: m.batch_norm(x.mT).mT,
    lambda m, x, y: m.batch_norm(x.flatten(0, 1)).view(x.shape),
    lambda m, x, y: m.instance_norm(x.mT).mT,
    lambda m, x, y: F.group_norm(x.mT, 2).mT,
    lambda m, x, y: F.avg_pool1d(x.mT, 3, 1, 1).mT,
    lambda m, x, y: m.across(x.mT).mT,
    lambda m, x, y: torch.einsum("nle,nme->nle", x, y.tanh()),
    lambda m, x, y: fused(m, x, y),
    lambda m, x, y: fused(m, x, y, is_causal=True),
    lambda m, x, y: fused(m, x, y, ~m.real[:, None, None] * -3.0 + m.bias.to(x)),
    lambda m, x, y: by_hand(x, y, lambda s: s + m.added.clamp(min=-10000)),
    lambda m, x, y: x + (y * m.closed).sum(1, keepdim=True),
    lambda m, x, y: x * (2 if y.sum() > 0 else 3),
    lambda m, x, y: changed(x, lambda x: x[:, 0].add_(1)),
    lambda m, x, y: changed(x, lambda x: x.mT.mul_(2)),
    lambda m, x, y: changed(x, lambda x: x.__setitem__((slice(None), 0), y[:, -1] * 2)),
    lambda m, x, y: changed(x + y, lambda x: x.data.mul_(2)),
    lambda m, x, y: m.table.expand_as(x).clone().add_(x),
    lambda m, x, y: without_gradient(x + y),
    lambda m, x, y: Reversal.apply(x),
    lambda m, x, y: Identity.apply(x),
    lambda m, x, y: Square.apply(x),
    lambda m, x, y: changed(m.dense(x), HalvedInPlace.apply),
    lambda m, x, y: checkpoint(m.dense, x, use_reentrant=False),
    lambda m, x, y: checkpoint(torch.tanh, x, use_reentrant=True),
]
# These give results of which every entry counts.
MASKED_POOLINGS = [
    lambda m, x, y: (x * m.real[..., None]).sum(1) / m.real.sum(1, keepdim=True),
    lambda m, x, y: x.masked_fill(~m.real[..., None], -torch.inf).max(1).values,
    lambda m, x, y: (x.masked_fill(~m.real[..., None], -1e9).softmax(1) * y).sum(1),
    lambda m, x, y: m.real[:, None].to(x) @ x,
    lambda m, x, y: m.dense(x[:, 0]).tanh(),
    lambda m, x, y: m.batch_norm(x[torch.arange(len(x)), m.real.byte().argmax(1)].repeat(2, 1)),
    lambda m, x, y: x.gather(1, m.real.byte().argmax(1)[:, None, None].expand_as(x[:, :1])),
    lambda m, x, y: F.mse_loss(x[m.real], y[m.real]),
    lambda m, x, y: F.cross_entropy(x.flatten(0, 1), m.labels.flatten(), label_smoothing=0.1),
    lambda m, x, y: F.cross_entropy(x.mT, m.labels, reduction="none").sum(1),
    lambda m, x, y: F.nll_loss(x.log_softmax(-1).mT, m.labels, reduction="sum"),
    lambda m, x, y: F.cross_entropy(x[:, :-1].flatten(0, 1), m.labels[:, 1:].flatten()),
]
POOLINGS = [
    *MASKED_POOLINGS,
    lambda m, x, y: F.cross_entropy(x.mT, m.labels.clamp(min=0)),
    lambda m, x, y: F.mse_loss(x, y),
    lambda m, x, y: F.l1_loss(x, y, reduction="sum"),
    lambda m, x, y: F.binary_cross_entropy(x.sigmoid().clamp(0.1, 0.9), (y > 0).to(x)),
    lambda m, x, y: F.kl_div(x.log_softmax(-1), y.softmax(-1).detach(), reduction="batchmean"),
    lambda m, x, y: F.cosine_similarity(x, y, 1),
    lambda m, x, y: x.mean(1),
    lambda m, x, y: x.amax(1),
    lambda m, x, y: x.min(0).values[m.real[0]],
    lambda m, x, y: x.std(),
    lambda m, x, y: x.logsumexp(1),
    lambda m, x, y: x[:, -1],
    lambda m, x, y: x[-1, 1:],
    lambda m, x, y: x.mT @ y,
    lambda m, x, y: (x - y).sum((0, 1)),
]


class Program(nn.Module):
    def __init__(self, steps, poolings, length, width, scale):
        super().__init__()
        self.steps, self.poolings = steps, poolings
        self.first, self.dense = nn.Linear(width, width), nn.Linear(width, width)
        self.across, self.norm = nn.Linear(length, length), nn.LayerNorm(width)
        self.batch_norm = nn.BatchNorm1d(width)
        self.instance_norm = nn.InstanceNorm1d(width, track_running_stats=True)
        self.matrix, self.gate = (
            nn.Parameter(torch.randn(width, width)),
            nn.Parameter(torch.ones(1)),
        )
        self.bias = nn.Parameter(torch.randn(2, length, length))
        self.closed = nn.Parameter(torch.zeros(length, 1))  # Zeros, but with a gradient.
        self.register_buffer("table", scale * torch.randn(length, width))
        nn.init.normal_(self.first.bias, 3 * scale, scale)

    def forward(self, x, attention_mask, labels):
        self.real, self.labels = attention_mask, labels
        self.added = (~attention_mask).to(x.dtype)[:, None, None] * torch.finfo(x.dtype).min
        self.other = self.table.flip(0).expand(len(x), -1, -1)
        values = [x * 2]
        values.append(self.first(values[0]))
        for step, a, b in self.steps:
            values.append(step(self, values[a], values[b]))
        pooled = [pool(self, values[a], values[b]) for pool, a, b in self.poolings]
        return values[1:], pooled


def draw(seed, dtype=torch.float64):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, length, width = rng.choice(
        [(3, 6, 4), (3, 4, 4), (4, 6, 4), (1, 4, 4), (2, 8, 2), (4, 4, 4)]
    )
    # Our kernels run in float32, where a large scale leaves too few digits to compare.
    scale, count = 10.0 ** rng.randint(-3, 3 if dtype is torch.float64 else 0), rng.randint(1, 5)

    def step(choices, values):
        return (
            rng.choice(choices),
            rng.choice([values - 1, rng.randrange(values)]),
            rng.randrange(values),
        )

    steps = [step(MIXING if rng.random() < 0.2 else ROWWISE, 2 + i) for i in range(count)]
    poolings = [step(POOLINGS, 2 + count) for _ in range(rng.randint(0, 2))]
    real = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    real[-1, -1] = False
    real = rng.choice([real, real, real.flip(1), real[:, torch.randperm(length)]])
    labels = torch.randint(width, real.shape).where(real, -100)
    x = scale * torch.randn(batch, length, width, dtype=dtype)
    mode = rng.choice([nullcontext, nullcontext, torch.no_grad, torch.inference_mode])
    return Program(steps, poolings, length, width, scale).to(dtype), x, real, labels, mode


def run(model, x, real, labels, mode):
    """The outputs, the gradients and the buffers, each as a list."""
    x = x.clone().requires_grad_()
    with mode():
        sequences, pooled = model(x, real, labels)
    assert all(type(y) is torch.Tensor for y in sequences + pooled)
    outputs = [y[real] for y in sequences] + pooled
    if mode is nullcontext:
        sum((y * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in outputs).backward()
    gradients = [y.grad if y.grad is not None else 0 * y for y in (x, *model.parameters())]
    return outputs, gradients, list(model.buffers())


def check(seed, dtype=torch.float64):
    """Whether the program skipped its padding. None if torch itself refuses it."""
    model, *inputs = draw(seed, dtype)
    twin = copy.deepcopy(model)
    try:
        expected = run(model, *inputs)
    except RuntimeError:  # Such as a change to a tensor that backward needs.
        return None
    if not all(y.isfinite().all() for part in expected for y in part):
        return None
    with accelerate(twin, skip_padding=True) as handle:
        found = run(twin, *inputs)
    limit = 1e-9 if dtype is torch.float64 else 1e-3
    for got, want in zip(found, expected, strict=True):
        largest = max(float(y.detach().abs().max()) for y in want)
        for a, b in zip(got, want, strict=True):
            torch.testing.assert_close(
                a, b, rtol=1e-6, atol=limit * largest, msg=lambda x: f"{seed}: {x}"
            )
    return ": skipping padding (calls" in str(handle)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    ("first", "dtype"),
    [
        (0, torch.float64),
        (300, torch.float32),
        *(pytest.param(x, torch.float64, marks=pytest.mark.sweep) for x in range(600, 6000, 300)),
    ],
)
def test_drawn_programs(first, dtype):
    outcomes = Counter(check(seed, dtype) for seed in range(first, first + 300))
    assert outcomes[True] > 60 and outcomes[False] > 60 and outcomes[None] < 30, outcomes


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_what_treats_rows_alone_or_hides_the_padding_is_skipped(mode):
    real = torch.arange(6) < torch.tensor([[6], [2], [4]])
    labels = torch.randint(4, real.shape).where(real, -100)
    steps = [(step, 1, 1) for step in ROWWISE[::-1]]  # Those that work in place come first.
    model = Program(steps, [(pool, 1, 1) for pool in MASKED_POOLINGS], 6, 4, 1.0)
    with accelerate(model, skip_padding=True) as handle, mode():
        model(torch.randn(3, 6, 4), real, labels)
    assert ": skipping padding (calls: 1)" in str(handle), str(handle)
