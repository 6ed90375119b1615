"""Real positions keep their values and gradients, whatever a model does with its padding."""

import copy

import pytest
import torch
from integrations.huggingface.tiny import assert_close, batch, build, generate
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fast_transformers import accelerate
from fast_transformers._routes.padding import Lazy, _route
from fast_transformers.backends.native import _library

pytestmark = pytest.mark.usefixtures("any_size")
REAL = torch.arange(10) < torch.tensor([[10], [4], [7]])


@pytest.fixture(autouse=True)
def any_padding(monkeypatch):
    monkeypatch.setattr(_route, "FEWEST_PADDED", 1)


@pytest.fixture
def rows(monkeypatch):
    """The numbers of rows that the native product has been given."""
    seen, run = set(), _library.Build.run

    def record(build, kernel, /, **fields):
        seen.update([len(fields["x"])] if kernel == "linear" else [])
        run(build, kernel, **fields)

    monkeypatch.setattr(_library.Build, "run", record)
    return seen


def skipped(handle):
    return ": skipping padding (calls" in str(handle) and "padding, because" not in str(handle)


def with_gradients(model, y):
    loss = (y * torch.arange(y.numel()).view(y.shape).sin()).sum()
    return y, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("family", "implementation"),
    [
        *((x, "sdpa") for x in ("bert", "modernbert", "llama", "gpt2", "mistral")),
        *((x, "eager") for x in ("bert", "gemma2", "mpnet")),
    ],
)
def test_transformers_models(family, implementation, side, rows):
    model, inputs = build(family, attn_implementation=implementation), batch(side)
    real = inputs["attention_mask"].bool()
    model.config.use_cache = family == "llama"  # A sliding cache would keep padding alone.
    expected = model(**inputs, output_hidden_states=True)
    gradients = with_gradients(model, expected.logits[real])
    with accelerate(model, skip_padding=True) as handle:
        assert_close(with_gradients(model, model(**inputs).logits[real]), gradients)
        with torch.no_grad():
            found = model(**inputs, output_hidden_states=True)
    assert skipped(handle) and rows == {17}
    for got, want in zip(found.hidden_states, expected.hidden_states, strict=True):
        assert type(got) is torch.Tensor and got.isfinite().all()
        assert_close(got[real], want[real])


def test_a_loss_and_generation():
    model, inputs = build("llama"), batch("left")
    labels = inputs["input_ids"].where(inputs["attention_mask"].roll(1, 1).bool(), -100)

    def results():
        return with_gradients(model, model(**inputs, labels=labels).loss), generate(model, inputs)

    labels[1, :4] = -100
    expected = results()
    with accelerate(model, skip_padding=True) as handle:
        assert_close(results(), expected)
    assert "skipping padding (calls: 1)" in str(handle) and "it fills a cache" in str(handle)


@pytest.mark.parametrize("options", [{}, {"use_cache": True}])
@torch.no_grad()
def test_a_step_without_the_mask_reads_the_true_padding_in_its_cache(options):
    model, inputs = build("llama"), batch("right")

    def step():
        return model(inputs["input_ids"][:, :1], cache=model(**inputs, **options).cache).logits

    expected = step()
    with accelerate(model, skip_padding=True) as handle:
        assert_close(step(), expected)
    assert ("it fills a cache" if options else "a later call reads") in str(handle)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_decoder_of_the_same_length_keeps_all_its_positions(family):
    model, inputs = build(family), batch("right") | {"decoder_input_ids": batch()["input_ids"]}
    expected = model(**inputs)[0]
    with accelerate(model, skip_padding=True) as handle:
        assert_close(model(**inputs)[0], expected)
    assert skipped(handle)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("samples", [slice(None), slice(1, 2)])
def test_torchs_transformer(batch_first, samples):
    model = nn.Transformer(16, 2, 2, 2, 32, 0.0, norm_first=True, batch_first=batch_first)
    real = REAL[samples]
    x = torch.randn(len(real), 10, 16)
    masks = dict.fromkeys((f"{name}_key_padding_mask" for name in ("src", "tgt", "memory")), ~real)
    turn = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
    expected = with_gradients(model, turn(model(turn(x), turn(x), **masks))[real])
    with accelerate(model, skip_padding=True) as handle:
        assert_close(with_gradients(model, turn(model(turn(x), turn(x), **masks))[real]), expected)
    assert skipped(handle)


class Headed(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.first, self.last, self.head = nn.Linear(8, 8), nn.Linear(8, 8), head

    def forward(self, x, attention_mask):
        return self.head(self.first(x).tanh(), attention_mask[..., None], self.last)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def written_through_a_view(x, real, last):
    x = x * 2
    x[:, 0].add_(1)
    return last(x) * real


def convolved(x, real, last):
    return last(functional.avg_pool1d(x.mT, 3, 1, 1).mT) * real


NEED_NO_PADDING = {
    "masked mean": lambda x, real, last: last((x * real).sum(1) / real.sum(1)),
    "masked maximum": lambda x, real, last: x.masked_fill(~real, -9).amax(1),
    "first token": lambda x, real, last: last(x[:, 0]),
    "last real token": lambda x, real, last: x[torch.arange(3), real.sum((1, 2)) - 1],
    "flattened": lambda x, real, last: last(x.view(-1, 8)).view(x.shape) * real,
    "in place": lambda x, real, last: functional.relu(last(x).add_(x), inplace=True) * real,
    "running sum": lambda x, real, last: last(x.cumsum(1)) * real,
}
NEED_PADDING = {
    "mean": lambda x, real, last: last(x.mean(1)),
    "maximum": lambda x, real, last: x.amax(1),
    "last position": lambda x, real, last: last(x[:, -1]),
    "convolution": convolved,
    "branch": lambda x, real, last: last(x) * real * (2 if x.abs().max() > 1 else 3),
    "number": lambda x, real, last: last(x) * real * x.sum().item(),
    "function": lambda x, real, last: last(Doubling.apply(x)) * real,
    "view": written_through_a_view,
    "checkpoint": lambda x, real, last: checkpoint(last, x, use_reentrant=False) * real,
}


@pytest.mark.parametrize("name", NEED_NO_PADDING | NEED_PADDING)
def test_what_reads_padding_is_found_in_the_very_first_call(name):
    model, x = Headed((NEED_NO_PADDING | NEED_PADDING)[name]), torch.randn(3, 10, 8)
    expected = with_gradients(model, model(x, REAL))
    with accelerate(model, skip_padding=True) as handle:
        for _ in range(2):
            assert_close(with_gradients(model, model(x, REAL)), expected)
    assert skipped(handle) == (name in NEED_NO_PADDING), str(handle)


def test_a_hook_may_keep_what_it_sees():
    model, inputs, kept = build("bert"), batch("right"), []
    model.bert.encoder.layer[0].register_forward_hook(lambda module, x, y: kept.append(y))
    model(**inputs)
    with accelerate(model, skip_padding=True):
        model(**inputs)
    real = inputs["attention_mask"].bool()
    assert type(kept[1]) is Lazy and kept[1].isfinite().all()
    assert_close(kept[1][real], kept[0][real])


def test_a_copy_skips_too_and_a_compiler_sees_the_whole_batch():
    model, inputs = build("bert"), batch("right")
    expected = model(**inputs).logits
    with accelerate(model, skip_padding=True):
        assert not copy.deepcopy(model)(**inputs).logits[1, -1].any()
        assert_close(torch.compile(model, backend="eager")(**inputs).logits, expected)
