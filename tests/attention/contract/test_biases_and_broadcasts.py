"""What every registered attention makes of biases, temperatures, a batch of 1 and wild padding."""

import pytest
import torch
from attention.contract.subjects import HEADS, LENGTH, SUBJECTS, WIDTH, draw, over, with_gradients
from model_helpers import PAPER_TYPES
from torch.testing import assert_close

from fast_transformers.attention import AFTFullAttention, ExactTopKAttention, FullAttention
from fast_transformers.masking import FullMask, LengthMask, TriangularCausalMask

pytestmark = pytest.mark.filterwarnings("ignore:.*not strictly causal")
every_subject = over(SUBJECTS)
ADD_ANY_BIAS = {"full", "local", "exact-topk", "reformer", "aft-full"}
ADD_NO_BIAS = {"retention", "gated-linear", "delta", *PAPER_TYPES}
SOFTMAX = [s for s in SUBJECTS if hasattr(s.build(), "softmax_temp")]
REAL = torch.arange(LENGTH) < torch.tensor([[LENGTH], [7]])


def attn_mask(subject):
    return TriangularCausalMask(LENGTH) if subject.causal else FullMask(LENGTH)


def with_key_bias(subject, attention, tensors, bias):
    lengths = FullMask(REAL)
    lengths.additive_matrix = lengths.additive_matrix + bias
    gates = {"inputs": tensors[3]} if attention.needs_input else {}
    torch.manual_seed(1)
    return attention(*tensors[:3], attn_mask(subject), lengths, lengths, **gates)


@every_subject
def test_a_bias_is_applied_or_refused(subject, backend):
    attention, tensors = subject.build(), draw()
    bias, mask = torch.randn(2, LENGTH), attn_mask(subject)
    mask.additive_matrix = mask.additive_matrix + bias[:, None, None]
    if subject.name in ADD_ANY_BIAS:
        y = subject.run(attention, tensors, REAL, attn_mask=mask)
        assert_close(y, with_key_bias(subject, attention, tensors, bias))
    else:
        is_sparse = subject.name == "block-sparse"
        reason = "differs between queries" if is_sparse else "holds a bias.*Attention cannot"
        with pytest.raises(ValueError, match=f"attn_mask {reason}"):
            subject.run(attention, tensors, attn_mask=attn_mask(subject).additive_matrix + bias[0])
    if subject.name in ADD_NO_BIAS:
        with pytest.raises(ValueError, match=type(attention).__name__):
            with_key_bias(subject, attention, tensors, bias)
        return
    # A bias that changes nothing, and one that leaves a key no weight.
    nothing = torch.zeros(2, LENGTH, requires_grad=True)
    y = with_key_bias(subject, attention, tensors, nothing)
    assert_close(y, subject.run(attention, tensors, REAL))
    assert torch.autograd.grad(y.square().sum(), nothing)[0].abs().max() > 1e-3
    bias[:, 5] = -60
    before = with_key_bias(subject, attention, tensors, bias)
    tensors[2][:, 5] += 100
    rows = torch.arange(LENGTH) != 5  # Key 5 may be the only one that query 5 sees.
    if subject.name not in ("reformer", "causal-improved-clustered"):  # There, for any query.
        assert_close(with_key_bias(subject, attention, tensors, bias)[:, rows], before[:, rows])


@pytest.mark.parametrize("scale", [0.7, -0.7])
@pytest.mark.parametrize("biased", [False, True])
def test_top_keys_are_those_of_largest_score(scale, biased, backend):
    q, k, v, _ = draw()
    bias = torch.randn(LENGTH, LENGTH, requires_grad=True)
    scores = scale * torch.einsum("nlhe,nshe->nhls", q, k) + bias * biased
    weights = scores.where(scores >= scores.topk(3).values[..., -1:], -torch.inf).softmax(3)
    attention, mask = ExactTopKAttention(3, scale).eval(), bias if biased else None
    outputs = attention(q, k, v, mask), torch.einsum("nhls,nshd->nlhd", weights, v)
    assert_close(*outputs)
    assert_close(attention.attention_weights(q, k, mask), weights)
    if biased:
        assert_close(*(torch.autograd.grad(y.square().sum(), bias)[0] for y in outputs))


@pytest.mark.parametrize("legacy", [False, True])
def test_aft_full_adds_a_bias_to_its_logits(legacy):
    (q, k, v, _), bias = draw(), torch.randn(LENGTH, LENGTH)
    attention = AFTFullAttention(LENGTH, 2, aft_legacy=legacy)
    w, keys = (attention.u @ attention.v.T)[:, :, None, None], k[:, None]
    z = (keys * w if legacy else keys + w) + bias[:, :, None, None]
    assert_close(attention(q, k, v, bias), q.sigmoid() * (z.softmax(2) * v[:, None]).sum(2))


def test_underflow_in_one_sample_leaves_the_bits_of_another():
    (q, k, v, _), mask = draw(), TriangularCausalMask(LENGTH)
    attention = AFTFullAttention(LENGTH, 2)
    before = attention(q, k, v, mask)
    k[1, -1] = 500
    after = attention(q, k, v, mask)
    assert torch.equal(after[0], before[0])
    assert_close(after[1, :-1], before[1, :-1])


@over(SOFTMAX)
@pytest.mark.parametrize("value", [0.7, -0.7])
def test_a_parameter_as_temperature(subject, value):
    tensors = draw(dtype=torch.float64)
    attention, fixed = (subject.build(length_limit=LENGTH).double() for _ in range(2))
    attention.softmax_temp = torch.nn.Parameter(torch.tensor(0.1, dtype=torch.float64))
    subject.run(attention, tensors)
    attention.softmax_temp.data.fill_(value)

    def at(temperature):
        fixed.softmax_temp = temperature
        return subject.run(fixed, tensors, REAL)[REAL]

    y = subject.run(attention, tensors, REAL)[REAL]
    assert_close(y, at(value))
    slope = (at(value + 1e-6) - at(value - 1e-6)).sum() / 2e-6
    gradient = torch.autograd.grad(y.sum(), attention.softmax_temp)[0]
    assert_close(gradient, slope, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("scale", [-0.5, 1e-12])
def test_reformer_avoids_a_token_itself_at_any_scale(scale, backend):
    subject = next(s for s in SUBJECTS if s.label == "reformer-masked")
    q, _, v, _ = draw()
    k, others = torch.nn.functional.normalize(q, dim=3), torch.eye(LENGTH) == 0
    y = subject.build(softmax_temp=scale, chunk_size=LENGTH)(q, q, v)
    assert_close(y, FullAttention(scale).eval()(q, k, v, others))


@every_subject
@pytest.mark.parametrize("single", [(1, 2), (0,), (2,)], ids=["memory", "queries", "values"])
@pytest.mark.sampled(3)
def test_a_batch_of_one_serves_every_sample(subject, single, backend):
    attention = subject.build()
    tensors = [x[:1] if index in single else x for index, x in enumerate(draw())]
    gates = {"inputs": tensors.pop()} if attention.needs_input else {}

    def run(tensors):
        torch.manual_seed(1)
        return attention(*tensors[:3], attn_mask(subject), None, LengthMask([9], LENGTH), **gates)

    def repeated(tensors):
        return run([x if len(x) == 2 else torch.cat([x, x]) for x in tensors])

    assert_close(*(with_gradients(f, attention, tensors) for f in (run, repeated)))


@every_subject
def test_the_output_can_be_changed_in_place(subject, backend):
    attention, tensors = subject.build(), draw()
    changed = with_gradients(lambda x: subject.run(attention, x).mul_(2), attention, tensors)
    assert_close(
        changed, with_gradients(lambda x: subject.run(attention, x) * 2, attention, tensors)
    )


@every_subject
@pytest.mark.parametrize("filler", [torch.nan, torch.inf, 1e30, 1e9])
@pytest.mark.sampled(3)
def test_wild_padding_reaches_no_gradient(subject, filler, backend):
    model, attention = subject.encoder(n_layers=2), subject.build()

    def encode(tensors):
        torch.manual_seed(1)
        return model(tensors[0], attn_mask(subject), REAL)[REAL]

    def attend(tensors):
        return subject.run(attention, tensors, REAL)[REAL]

    x = torch.randn(2, LENGTH, HEADS * WIDTH)
    for function, module, tensors in (encode, model, [x]), (attend, attention, draw()):
        wild = [x.index_put((~REAL,), torch.tensor(filler)) for x in tensors]
        assert_close(*(with_gradients(function, module, one) for one in (wild, tensors)))
