import pytest
import torch
from approximate_helpers import (
    assert_same_with_gradients,
    assert_values,
    best,
    heads_first,
    ragged,
    random_qkv,
    seeded_call,
    sequence,
    softmax_over,
)

from fast_transformers.attention import (
    ClusteredAttention,
    FullAttention,
    ImprovedClusteredAttention,
    ImprovedClusteredCausalAttention,
)
from fast_transformers.clustering.hamming import cluster
from fast_transformers.functional.clustered import cluster_queries, random_planes
from fast_transformers.hashing import compute_hashes
from fast_transformers.masking import FullMask, LengthMask, TriangularCausalMask

pytestmark = pytest.mark.filterwarnings("ignore:.*not strictly causal")
FAMILY = [ClusteredAttention, ImprovedClusteredAttention, ImprovedClusteredCausalAttention]


def build(kind, clusters=3, topk=4, **options):
    if kind is not ClusteredAttention:
        options["topk"] = topk
    return kind(clusters, **options).eval()


def formula(kind, q, k, v, groups, real_keys, topk, scale):
    q, k, v = heads_first(q, k, v)
    together = (groups[..., :, None] == groups[..., None, :]).double()
    means = together @ q / together.sum(-1, keepdim=True)
    mean_scores, scores = scale * means @ k.mT, scale * q @ k.mT
    allowed = real_keys[:, None, None].expand_as(scores)
    weights, top = softmax_over(mean_scores, allowed), best(mean_scores, allowed, topk)
    if kind is ImprovedClusteredAttention:
        mass = (weights * top).sum(-1, keepdim=True)
        weights = mass * softmax_over(scores, top) + weights * ~top
    elif kind is ImprovedClusteredCausalAttention:
        weights = softmax_over(scores, top.tril())
    return (weights @ v * (groups >= 0)[..., None]).transpose(1, 2)


@pytest.mark.parametrize("kind", FAMILY)
@pytest.mark.parametrize(("keys", "key_heads", "temp"), [(11, 2, None), (14, 1, 0.8), (7, 2, 0)])
def test_matches_its_formula_given_the_clusters(backend, kind, keys, key_heads, temp):
    q, k, v = inputs = random_qkv(11, keys, key_heads=key_heads)
    real_queries, real_keys = ragged(11), ragged(keys)
    actual = seeded_call(build(kind, softmax_temp=temp), q, k, v, None, real_queries, real_keys)
    torch.manual_seed(1)
    groups, _ = cluster_queries(q, real_queries, clusters=3, iterations=10, bits=32, hash_bias=True)
    assert len(groups[0, 0].unique()) == 3
    expected = formula(kind, q, k, v, groups, real_keys, 4, temp or 0.5)
    assert_same_with_gradients(actual, expected, inputs)


@pytest.mark.parametrize("hash_bias", [True, False])
def test_clustering_is_hashing_then_k_means(backend, hash_bias):
    q, lengths = torch.randn(2, 30, 2, 4), torch.tensor([30, 17])
    real = torch.arange(30) < lengths[:, None]
    torch.manual_seed(1)
    found, _ = cluster_queries(q, real, clusters=4, iterations=3, bits=20, hash_bias=hash_bias)
    torch.manual_seed(1)
    planes = random_planes(20, 4, hash_bias, q.device)
    q = q - torch.stack([q[0].mean(0), q[1, :17].mean(0)])[:, None]
    hashes = compute_hashes(q.transpose(1, 2).reshape(-1, 4), planes).view(2, 2, 30)
    groups, _ = cluster(hashes, lengths, clusters=4, iterations=3, bits=20)
    assert torch.equal(found, groups.long().where(real[:, None], -1))


@pytest.mark.parametrize("hash_bias", [True, False])
def test_planes_are_standard_normal_and_orthogonal_in_runs(hash_bias):
    planes = random_planes(4002, 4, hash_bias, "cpu")
    normals = planes[:, :-1]
    for run in normals[:4], normals[-2:]:
        torch.testing.assert_close((run @ run.T).triu(1), torch.zeros(len(run), len(run)))
    variances = torch.tensor([1.0, 1, 1, 1, hash_bias])
    torch.testing.assert_close(planes.T @ planes / 4002, variances.diag(), rtol=0, atol=0.07)
    assert normals.square().sum(1).var() == pytest.approx(8, rel=0.1)  # That of χ²(4).


def test_a_shared_mean_does_not_hide_the_clusters():
    side = torch.arange(40) % 2
    q = (1000 + 4 * side).view(1, 40, 1, 1) * torch.ones(8)
    groups, _ = cluster_queries(q, None, clusters=8, iterations=3, bits=16, hash_bias=False)
    assert torch.equal(groups[0, 0] != groups[0, 0, 0], side.bool())


@pytest.mark.parametrize("kind", FAMILY)
def test_reaches_full_attention_in_the_limit(backend, kind):
    q, k, v = inputs = random_qkv(10, 10, width=16)
    mask = TriangularCausalMask(10) if kind is ImprovedClusteredCausalAttention else None
    actual = build(kind, clusters=100, topk=10, bits=64)(q, k, v, mask)
    assert_same_with_gradients(actual, FullAttention().eval()(q, k, v, mask), inputs)


@pytest.mark.parametrize(("values", "slope"), [((1, 0), 0.235), ((1, 1), 0)])
def test_gradient_passes_through_the_top_mass(values, slope):
    q = sequence(0.5).requires_grad_()
    build(ImprovedClusteredAttention, 1, 1)(q, sequence(1, 0), sequence(*values)).backward()
    assert_values(q.grad, [slope])


@pytest.mark.parametrize(("length", "real"), [(8, 5), (16, 9), (32, 20)])
def test_fewer_real_keys_than_topk_is_full_attention(length, real):
    q, k, v = torch.randn(3, 1, length, 2, 4)
    v[:, real:] = 1000
    masks = None, *[LengthMask([real], length)] * 2
    actual = build(ImprovedClusteredAttention, 2, 32)(q, k, v, *masks)
    expected = FullAttention().eval()(q, k, v, *masks)
    torch.testing.assert_close(actual[:, :real], expected[:, :real])


@pytest.mark.parametrize("other_length", [3, 1, 0])
def test_topk_does_not_depend_on_other_samples(other_length):
    q, k, v = (sequence(*x).expand(2, -1, -1, -1) for x in [(1, 1, 1), (0, 1, 2), (1, 2, 3)])
    lengths = LengthMask([3, other_length])
    y = build(ImprovedClusteredCausalAttention, 1, 3)(q, k, v, None, lengths, lengths)
    assert_values(y[0], [1, 1.731, 2.575])


def test_the_causal_type_leaks_and_warns_once():
    attention = build(ImprovedClusteredCausalAttention, 1, 1)
    for last_key, expected in (0, [1, 1, 1]), (5, [0, 0, 3]):
        y = attention(sequence(1, 1, 1), sequence(1, 0, last_key), sequence(1, 2, 3))
        assert_values(y, expected)
    with pytest.warns(UserWarning, match="not strictly causal") as caught:
        attention = build(ImprovedClusteredCausalAttention)
        for _ in range(2):
            attention(*random_qkv(), TriangularCausalMask(11))
    assert len(caught) == 1


@pytest.mark.parametrize("kind", FAMILY)
def test_padding_contents_reach_nothing(backend, kind):
    real = ragged(16)
    real[0] = False
    clean = random_qkv(16, 16)
    dirty = [x.where(real[..., None, None], torch.nan) for x in clean]
    actual, expected = (seeded_call(build(kind), *x, None, real, real) for x in (dirty, clean))
    assert not actual[~real].any()
    assert_same_with_gradients(actual, expected, clean)


@pytest.mark.parametrize("kind", FAMILY)
def test_follows_torch_seed(kind):
    attention, inputs = build(kind, 16, bits=4).train(), random_qkv(40, 40)
    first, again, other = (seeded_call(attention, *inputs, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_dropout_is_drawn_once_per_cluster():
    attention, inputs = ClusteredAttention(1, attention_dropout=0.5), random_qkv()
    y = attention(*inputs)
    assert torch.equal(y, y[:, :1].expand_as(y))
    assert not torch.allclose(y, attention.eval()(*inputs))


def test_dropout_reaches_top_keys_and_the_rest():
    attention = ImprovedClusteredAttention(1, topk=20, attention_dropout=0.25)
    q, k = torch.randn(2, 8, 40, 2, 4) / 10
    weights = attention(q, k, torch.eye(40)[None, :, None].expand(8, 40, 2, 40))
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert weights.sum(-1).mean().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("kind", FAMILY)
@pytest.mark.parametrize(
    ("given", "meant"), [([5], [5, 5, 5]), ([8, 250, 2], [8, 8, 2])], ids=["one row", "too long"]
)
def test_odd_length_masks_are_safe(kind, given, meant):
    inputs, outputs = random_qkv(8, 8), []
    for lengths in given, meant:
        torch.manual_seed(1)
        outputs.append(build(kind)(*inputs, None, LengthMask(lengths, 8), LengthMask(lengths, 8)))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("kind", FAMILY)
def test_unsupported_masks_raise(kind):
    causal = kind is ImprovedClusteredCausalAttention
    with pytest.raises(RuntimeError if causal else AssertionError, match="attn_mask"):
        build(kind)(*random_qkv(), FullMask(11) if causal else TriangularCausalMask(11))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("bits", 65),
        ("bits", 200),
        ("clusters", 0),
        ("iterations", 0),
        ("topk", 2.9),
        ("hash_bias", "False"),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        build(ImprovedClusteredAttention, **{name: value})
