import pytest
import torch
from approximate_helpers import (
    assert_same_with_gradients,
    assert_values,
    heads_first,
    ragged,
    random_qkv,
    seeded_call,
    sequence,
    softmax_over,
)
from torch.nn.functional import normalize

from fast_transformers.attention import FullAttention, ReformerAttention
from fast_transformers.masking import FullMask, TriangularCausalMask

pytestmark = pytest.mark.filterwarnings("ignore:.*not strictly causal")


def formula(q, v, allowed, real, chunk_size, masked, planes):
    q, _, v = heads_first(q, q, v)
    k = normalize(q, dim=-1) * real[:, None, :, None]
    scores = (q @ k.mT - masked * 1e9 * torch.eye(q.shape[2])) / q.shape[3] ** 0.5
    rounds = []
    for plane in planes:
        projections = k @ plane.double().T
        buckets = torch.cat([projections, -projections], -1).argmax(-1)
        chunks = buckets.argsort(stable=True).argsort() // chunk_size
        gap = chunks[..., :, None] - chunks[..., None, :]
        visible = ((gap == 0) | (gap == 1)) & allowed & real[:, None, None]
        rounds.append(softmax_over(scores, visible) @ v)
    return torch.stack(rounds).mean(0).transpose(1, 2)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("pattern", ["all", "causal", "random"])
@pytest.mark.parametrize(("length", "chunk_size", "key_heads"), [(12, 3, 2), (11, 4, 1), (7, 1, 2)])
def test_matches_its_formula_given_the_planes(
    backend, masked, pattern, length, chunk_size, key_heads
):
    (q, k, v), real = random_qkv(length, length, key_heads=key_heads), ragged(length)
    ones = torch.ones(length, length, dtype=torch.bool)
    allowed = {"all": ones, "causal": ones.tril(), "random": torch.rand(ones.shape) < 0.5}[pattern]
    attention = ReformerAttention(chunk_size, bits=3, rounds=2, masked=masked).eval()
    actual = seeded_call(attention, q, k, v, FullMask(allowed), None, real)
    torch.manual_seed(1)
    planes = [torch.randn(3, 4) for _ in range(2)]
    expected = formula(q, v, allowed, real, chunk_size, masked, planes)
    assert_same_with_gradients(actual, expected, [q, k, v])


def test_one_chunk_is_full_attention_over_unit_keys(backend):
    q, k, v = random_qkv()
    expected = FullAttention().eval()(q, normalize(q, dim=-1), v)
    assert_same_with_gradients(ReformerAttention().eval()(q, k, v), expected, [q, v])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_zero_query_stays_finite(dtype):
    q = sequence(0, 1).to(dtype).requires_grad_()
    y = ReformerAttention(2).eval()(q, q, sequence(1, 3).to(dtype))
    assert_values(y[:, 0], [2])
    assert torch.autograd.grad(y.sum(), q)[0].isfinite().all()


def test_nan_in_padding_reaches_no_gradient(backend):
    (q, k, v), real = random_qkv(), ragged(11)
    outputs = []
    for filler in torch.nan, 0:
        inputs = [x.where(real[..., None, None], filler) for x in (q, k, v)]
        outputs.append(seeded_call(ReformerAttention(4).eval(), *inputs, None, real, real))
    assert_same_with_gradients(*outputs, [q, v])


def test_a_wholly_masked_row_gives_zero():
    allowed = torch.tensor([[True], [False], [True]]).expand(3, 3)
    q = sequence(1, 1, 1)
    assert_values(ReformerAttention().eval()(q, q, sequence(1, 2, 6), allowed), [3, 0, 3])


def test_a_causal_mask_hides_future_values_and_warns_once():
    attention, (q, k, v) = ReformerAttention(2).eval(), random_qkv()
    with pytest.warns(UserWarning, match="not strictly causal") as caught:
        for _ in range(2):
            y = attention(q, k, v, TriangularCausalMask(11))
    assert len(caught) == 1
    assert not torch.autograd.grad(y[:, :6].sum(), v)[0][:, 6:].any()


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="self attention"):
        ReformerAttention()(*random_qkv(5, 7))
    with pytest.raises(ValueError, match="masked"):
        ReformerAttention(masked="False")
    with pytest.raises(ValueError, match="rounds"):
        ReformerAttention(rounds=0)
