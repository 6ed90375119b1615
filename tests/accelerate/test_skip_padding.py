"""Real positions keep their values and gradients, whatever a model does with its padding."""

import copy

import pytest
import torch
from backends.native.harness import spying
from integrations.huggingface.tiny import assert_close, batch, build, generate
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fast_transformers import accelerate
from fast_transformers._accelerate.padding import Followed
from fast_transformers._accelerate.padding._budget import Budget
from fast_transformers._accelerate.padding._forms import Tokens

pytestmark = pytest.mark.usefixtures("any_size", "any_padding")
PAYS = Budget.pays  # As it is without `any_padding`.
REAL = torch.arange(10) < torch.tensor([[10], [4], [7]])


@pytest.fixture
def rows():
    """The numbers of rows that the native product has been given."""
    seen = set()
    with spying(lambda kernel, fields: kernel == "linear" and seen.add(len(fields["x"]))):
        yield seen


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
def test_transformers_models(family, implementation, side, rows, routes_alone):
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
    assert isinstance(kept[1], Followed) and kept[1].isfinite().all()
    assert_close(kept[1][real], kept[0][real])


def test_a_copy_skips_too_and_a_compiler_sees_the_whole_batch():
    model, inputs = build("bert"), batch("right")
    expected = model(**inputs).logits
    with accelerate(model, skip_padding=True):
        assert not copy.deepcopy(model)(**inputs).logits[1, -1].any()
        assert_close(torch.compile(model, backend="eager")(**inputs).logits, expected)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, src, tgt, src_key_padding_mask):
        return self.left(src), self.right(tgt)


class Unnamed(Towers):
    def forward(self, queries, memory, attention_mask):
        return self.left(queries), self.right(memory)


class Learned(Towers):
    def forward(self, x, attention_mask):
        return self.left(x), self.right(torch.ones(x.shape))


@pytest.mark.parametrize("kind", [Towers, Unnamed, Learned])
def test_a_mask_belongs_to_its_own_input(kind):
    model, (x, y) = kind(), torch.randn(2, 3, 10, 8)
    inputs = {Towers: (x, y, ~REAL), Unnamed: (x, y, REAL), Learned: (x, REAL)}[kind]
    expected = model(*inputs)
    with accelerate(model, skip_padding=True) as handle:
        found = model(*inputs)
    assert_close((found[0][REAL], found[1]), (expected[0][REAL], expected[1]))
    assert skipped(handle) == (kind is not Unnamed)
    assert ("not clear which input" in str(handle)) == (kind is Unnamed)


@pytest.mark.parametrize(
    "mask", [torch.ones(10, 10).tril().bool(), REAL.float().log(), (~REAL | ~REAL.flip(0)) * -1e4]
)
def test_a_square_or_additive_mask_is_no_padding(mask):
    model, x = Headed(lambda x, real, last: last(x)), torch.randn(len(mask), 10, 8)
    expected = model(x, mask)
    with accelerate(model, skip_padding=True):
        assert_close(model(x, mask), expected)


def test_the_padding_of_a_memory_is_not_that_of_its_queries():
    model, (x, memory) = nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(2, 3, 10, 8)
    expected = model(x, memory, memory, ~REAL, need_weights=False)[0]
    with accelerate(model, skip_padding=True):
        assert_close(model(x, memory, memory, ~REAL, need_weights=False)[0], expected)


@torch.no_grad()
def test_an_encoder_that_strips_its_padding_keeps_its_zeros():
    class Summed(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.dense, self.encoder = nn.Linear(8, 8), nn.TransformerEncoder(layer, 1)

        def forward(self, src, src_key_padding_mask):
            return self.encoder(self.dense(src), None, src_key_padding_mask).sum(1)

    model, x = Summed().eval(), torch.randn(3, 10, 8)
    expected = model(x, ~REAL)
    with accelerate(model, skip_padding=True):
        assert_close(model(x, ~REAL), expected)


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_a_returned_hidden_state_gets_its_whole_gradient(layer):
    model, inputs = build("bert"), batch("right")
    real = inputs["attention_mask"].bool()

    def gradients():
        output, seen = model(**inputs, output_hidden_states=True), []
        hidden = output.hidden_states[layer]
        score = output.logits[real].square().sum() + hidden[real].sum()
        asked = torch.autograd.grad(score, hidden, retain_graph=True)[0]
        hidden.retain_grad(), hidden.register_hook(seen.append), score.backward()
        return [x[real] for x in (asked, hidden.grad, *seen)]

    expected = gradients()
    with accelerate(model, skip_padding=True) as handle:
        assert_close(gradients(), expected)
    assert skipped(handle)


def test_real_tokens_keep_their_dropout_when_padding_is_computed_after_all():
    def head(x, real, last):
        x = functional.dropout(last(x), 0.5)
        return x[:, 0] * 1, x.mean(1), x[:, 0] * 1

    model = Headed(head)
    with accelerate(model, skip_padding=True) as handle:
        before, _, after = model(torch.randn(3, 10, 8), REAL)
    assert torch.equal(before, after) and not skipped(handle)


def test_no_random_number_is_drawn():
    model, x = Headed(NEED_PADDING["mean"]), torch.randn(3, 10, 8)
    state = torch.get_rng_state()
    with accelerate(model, skip_padding=True):
        model(x, REAL)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda x: x.data])
def test_a_weight_that_has_changed_is_not_used_for_the_padding(alias):
    def head(x, real, last):
        y = last(x)
        alias(last.weight).mul_(2)
        return y.mean(1)

    model = Headed(head)
    with (
        accelerate(model, skip_padding=True),
        pytest.raises(RuntimeError, match="changed a weight"),
    ):
        model(torch.randn(3, 10, 8), REAL)


def test_a_budget_wants_more_padding_for_small_layers_and_for_scores():
    def pays(width, padded, scores=0):
        with torch.device("meta"):
            budget = Budget(nn.Linear(width, width))
        tokens = Tokens(torch.ones(8, 256, dtype=torch.bool))
        tokens.scores = scores
        budget.learn(4, [tokens])
        return PAYS(budget, padded, 8, 256)

    assert pays(768, 400) and not pays(768, 200) and not pays(64, 1500)
    assert not pays(768, 400, scores=8 * 12 * 256**2)


def test_one_tensor_may_be_the_source_and_the_target():
    model, inputs = build("t5"), batch("right")
    inputs["decoder_input_ids"] = inputs["input_ids"]
    expected = model(**inputs).logits
    with accelerate(model, skip_padding=True) as handle:
        assert_close(model(**inputs).logits, expected)
    assert skipped(handle)


@pytest.mark.parametrize("pack", [lambda x: (x,), lambda x: x.mT, lambda x: x[:, None]])
def test_any_other_argument_may_be_what_the_mask_describes(pack):
    class Reads(Towers):
        def forward(self, queries, memory, attention_mask):
            return self.left(queries)

    model, (x, y) = Reads(), torch.randn(2, 3, 10, 8)
    expected = model(x, pack(y), REAL)
    with accelerate(model, skip_padding=True):
        assert_close(model(x, pack(y), REAL), expected)


def test_an_inner_mask_does_not_blank_what_the_outer_one_calls_real():
    class HidesMore(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x, attention_mask):
            x, hidden = x.flip(2), ~attention_mask | (torch.arange(10) == 2)
            return self.attention(x, x, x, hidden, need_weights=False)[0]

    model, x = HidesMore(), torch.randn(3, 10, 8)
    expected = model(x, REAL)[REAL]
    with accelerate(model, skip_padding=True):
        assert_close(model(x, REAL)[REAL], expected)


def slope(x, real, last):
    return torch.autograd.grad((last(x) * real).square().sum(), x, create_graph=True)[0] * real


@pytest.mark.parametrize(
    "head",
    [
        slope,
        lambda x, real, last: torch.func.grad(lambda y: y.square().sum())(x.sum(1) + x[:, 0]),
        lambda x, real, last: torch.ones_like(x.mT).mT.view(-1).sum() * last(x) * real,
    ],
)
def test_derivatives_and_strides_inside_a_forward(head):
    model, x = Headed(head), torch.randn(3, 10, 8)
    expected = with_gradients(model, model(x, REAL))
    with accelerate(model, skip_padding=True):
        assert_close(with_gradients(model, model(x, REAL)), expected)
